#include "control/draft.h"

#include <string.h>

#include "control/scene.h"

static struct keel_change *changes_of(const struct keel_draft *draft)
{
    return (struct keel_change *)draft->changes.data;
}

void keel_draft_open(struct keel_draft *draft, const struct keel_roster *roster, const struct keel_view *view)
{
    *draft = (struct keel_draft){.roster = roster, .changed = true};
    if (!view)
        return;
    draft->head = *view;
    keel_bytes_append(&draft->changes, keel_view_changes(view), view->changes * sizeof(struct keel_change));
    keel_bytes_append(&draft->news, keel_view_news(view), view->news_size);
}

void keel_draft_close(struct keel_draft *draft)
{
    keel_bytes_free(&draft->changes);
    keel_bytes_free(&draft->news);
}

static struct keel_change *find(const struct keel_draft *draft, int node, size_t *at)
{
    *at = keel_changes_find(changes_of(draft), draft->head.changes, node);
    return *at < draft->head.changes && changes_of(draft)[*at].seat.node == node ? &changes_of(draft)[*at]
                                                                                 : NULL;
}

const struct keel_seat *keel_draft_seat(const struct keel_draft *draft, int node)
{
    size_t at;
    const struct keel_change *change = find(draft, node, &at);
    return change ? &change->seat : &draft->roster->seats[node];
}

struct keel_seat *keel_draft_edit(struct keel_draft *draft, int node)
{
    size_t at;
    struct keel_change *change = find(draft, node, &at);
    if (!change) {
        change = keel_bytes_insert(&draft->changes, at * sizeof *change, sizeof *change);
        *change = (struct keel_change){draft->roster->seats[node], draft->roster->seats[node].member};
        draft->head.changes++;
    }
    draft->changed = true;
    return &change->seat;
}

void keel_draft_announce(struct keel_draft *draft, struct keel_item item, const char *text, size_t size)
{
    item.number = ++draft->head.news_count;
    keel_items_append(&draft->news, item, text, size);
    draft->changed = true;
}

void keel_draft_trim(struct keel_draft *draft, uint64_t seen)
{
    size_t end = 0, offset = 0;
    for (const struct keel_item *item;
         (item = keel_items_next(draft->news.data, draft->news.size, &offset)) && item->number <= seen;)
        end = offset;
    keel_bytes_remove(&draft->news, 0, end);
}

struct keel_blob *keel_draft_seal(struct keel_draft *draft)
{
    struct keel_blob *blob = keel_blob_create(sizeof draft->head + draft->changes.size + draft->news.size);
    draft->head.stamp.version++;
    draft->head.news_size = (uint32_t)draft->news.size;
    draft->changed = false;
    char *end = mempcpy(blob->data, &draft->head, sizeof draft->head);
    if (draft->changes.size > 0)
        end = mempcpy(end, draft->changes.data, draft->changes.size);
    if (draft->news.size > 0)
        memcpy(end, draft->news.data, draft->news.size);
    return blob;
}

void keel_draft_agree(struct keel_draft *draft)
{
    for (uint32_t i = 0; i < draft->head.changes; i++)
        changes_of(draft)[i].member_before = changes_of(draft)[i].seat.member;
}
