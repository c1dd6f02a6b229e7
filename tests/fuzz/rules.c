/* Users' rules and lists of lines to ignore, in Keel's formats and in FaultDiag's, and what they do to a log.
 * The input begins with the rules. Its other parts are "ignore" and "log". */
#include <stdlib.h>
#include <unistd.h>

#include "diagnose/search.h"
#include "harness/diagnosing.h"

static const struct part *log_part;

static void on_hit(void *found, uint32_t pattern, const char *at)
{
    (void)at;
    ((bool *)found)[pattern] = true;
}

/* The sieve must not lose a line that a pattern matches. */
static void check_search(const struct keel_search *search, const struct keel_patterns *patterns)
{
    char *text = exact_copy(log_part->text, log_part->size);
    bool *found = keel_allocate(patterns->count, sizeof *found);
    struct keel_searcher *searcher = keel_searcher_create(search);
    struct keel_line line = {.start = text, .message = text, .end = text + log_part->size};
    CHECK(keel_search(searcher, (struct keel_span){text, log_part->size}, on_hit, found));
    for (size_t i = 0; i < patterns->count; i++)
        CHECK(found[i] || !keel_pattern_match(&patterns->at[i], &line, NULL));
    keel_searcher_destroy(searcher);
    free(found);
    free(text);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(keel_rules_add_builtin) __wrap_keel_rules_add_builtin;
__typeof__(keel_rules_free) __wrap_keel_rules_free, __real_keel_rules_free;
__typeof__(keel_search_create) __wrap_keel_search_create, __real_keel_search_create;

/* The built-in rules are lent with one pattern only, as a search for all takes long to prepare. */
int __wrap_keel_rules_add_builtin(struct keel_rules *rules, struct keel_error *err)
{
    const struct keel_rules *builtin = builtin_rules();
    const struct keel_map *ids = &builtin->by_id;
    rules->all.at = exact_copy(builtin->all.at, builtin->all.count * sizeof *builtin->all.at);
    rules->all.count = rules->all.room = builtin->all.count;
    rules->by_id =
        (struct keel_map){exact_copy(ids->keys, ids->room * sizeof *ids->keys),
                          exact_copy(ids->values, ids->room * sizeof *ids->values), ids->count, ids->room};
    return keel_patterns_add(&rules->patterns, "Error:", false,
                             (int32_t)(keel_rules_find(builtin, "python.exception") - builtin->all.at), err);
}

void __wrap_keel_rules_free(struct keel_rules *rules)
{
    size_t lent = builtin_rules()->all.count;
    rules->all.count -= lent;
    memmove(rules->all.at, rules->all.at + lent, rules->all.count * sizeof *rules->all.at);
    __real_keel_rules_free(rules);
}

int __wrap_keel_search_create(const struct keel_patterns *patterns, struct keel_span sample,
                              struct keel_search **search, struct keel_error *err)
{
    (void)sample;
    CHECK(__real_keel_search_create(patterns, (struct keel_span){log_part->text, log_part->size}, search,
                                    err) == KEEL_OK);
    check_search(*search, patterns);
    return KEEL_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

bool fuzz(struct input *input)
{
    const struct part *ignore = part_named(input, "ignore");
    if (!(log_part = part_named(input, "log")))
        log_part = input->parts;
    struct memory_file rules = memory_file_of(input->parts->text, input->parts->size),
                       ignored = memory_file_of(ignore ? ignore->text : "", ignore ? ignore->size : 0),
                       log = memory_file_of(log_part->text, log_part->size);
    json_t *diagnosis =
        checked_diagnosis((struct keel_inquiry){.paths = (char *[]){log.path},
                                                .path_count = 1,
                                                .rule_files = (char *[]){rules.path, NULL},
                                                .ignore_files = (char *[]){ignored.path, NULL}});
    bool taken = diagnosis;
    json_decref(diagnosis);
    close(rules.fd);
    close(ignored.fd);
    close(log.fd);
    return taken;
}
