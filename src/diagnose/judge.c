/* Which rule takes a line, and with which fields. */
#include <stdio.h>

#include "diagnose/reader.h"

/* How far context reaches, in lines; other ranks' tracebacks may stand in between. */
enum { CONTEXT_REACH = 40, LONGEST_LIST = 1 << 16 };

static uint64_t writer_of(const struct keel_fields *fields)
{
    uint64_t writer = keel_mix((uint64_t)fields->number[F_RANK], (uint64_t)fields->number[F_TASK]);
    writer = keel_mix(writer, (uint64_t)fields->number[F_LOCAL]);
    if (fields->flags & LINE_OWN_HOST)
        writer = keel_mix(writer, keel_hash(fields->word[W_HOST].at, fields->word[W_HOST].length));
    return writer | 1;
}

static bool reaches(const struct keel_context *context, uint64_t writer, int64_t number)
{
    return context->writer == writer && number - context->line <= CONTEXT_REACH;
}

static void remember(struct keel_context *context, uint64_t writer, const struct keel_fields *fields,
                     int64_t number)
{
    if (!reaches(context, writer, number)) {
        *context = (struct keel_context){.writer = writer};
        memset(context->number, 0xff, sizeof context->number);
    }
    context->line = number;
    for (int f = 0; f < F_COUNT; f++)
        if (fields->number[f] != KEEL_NONE)
            context->number[f] = fields->number[f];
    for (int w = 0; w < W_COUNT; w++)
        if (fields->word[w].length)
            snprintf(context->word[w], sizeof context->word[w], "%.*s", (int)fields->word[w].length,
                     fields->word[w].at);
}

static void inherit(const struct keel_context *context, struct keel_fields *fields)
{
    for (int f = 0; f < F_COUNT; f++)
        if (fields->number[f] == KEEL_NONE)
            fields->number[f] = context->number[f];
    for (int w = 0; w < W_COUNT; w++)
        if (!fields->word[w].length)
            fields->word[w] = (struct keel_span){context->word[w], strlen(context->word[w])};
}

static bool outranks(const struct keel_reader *reader, const struct keel_pattern *a,
                     const struct keel_pattern *b)
{
    const struct keel_rules *rules = reader->logs->rules;
    const struct keel_rule *left = &rules->all.at[a->rule], *right = &rules->all.at[b->rule];
    if ((left == reader->event) != (right == reader->event)) /* its message may quote anything */
        return left == reader->event;
    if (left->users != right->users)
        return left->users;
    if (left->role != right->role)
        return left->role < right->role;
    return a->weight != b->weight ? a->weight > b->weight : a < b;
}

/* Candidates are tried from the best down, so that usually one match is all it takes. */
const struct keel_rule *keel_take_line(struct keel_reader *reader, struct keel_line *line, const char **focus)
{
    const struct keel_rules *rules = reader->logs->rules;
    const struct keel_pattern *patterns = rules->patterns.at;
    uint32_t *ids = reader->candidates.at;
    for (size_t left = reader->candidates.count; left > 0; left--) {
        size_t best = 0;
        for (size_t i = 1; i < left; i++)
            if (outranks(reader, &patterns[ids[i]], &patterns[ids[best]]))
                best = i;
        if ((*focus = keel_pattern_match(&patterns[ids[best]], line, &line->fields)))
            return &rules->all.at[patterns[ids[best]].rule];
        ids[best] = ids[left - 1];
    }
    return NULL;
}

static void keep_each_listed(struct keel_reader *reader, const struct keel_rule *rule, struct keel_line *line,
                             const char *focus, int64_t number)
{
    const char *at = line->fields.list.at, *end = at + line->fields.list.length;
    for (int left = LONGEST_LIST; at < end;) {
        int32_t low, high;
        const char *next = keel_read_number(at, end, &low);
        if (!next) {
            at++;
            continue;
        }
        high = low;
        const char *range_end = keel_read_number(keel_read_text(next, end, "-"), end, &high);
        at = range_end ? range_end : next;
        for (int64_t value = low; value <= high && left > 0; value++, left--) {
            line->fields.number[line->fields.list_field] = (int32_t)value;
            keel_keep(reader, rule, line, focus, number);
        }
    }
}

/* Where writers share a line, the last label before the match is the right one. */
static void find_inner_rank(struct keel_line *line, const char *focus)
{
    int32_t rank;
    for (const char *at = line->message; at < focus && (at = memchr(at, '[', (size_t)(focus - at))); at++)
        if (keel_read_text(keel_read_number(keel_read_text(at, focus, "[rank"), focus, &rank), focus, "]:"))
            line->fields.number[F_RANK] = rank;
}

static bool ends_with(const char *start, const char *end, const char *text)
{
    size_t length = strlen(text);
    return (size_t)(end - start) >= length && memcmp(end - length, text, length) == 0;
}

/* A program's own logger may put the rank anywhere: "- ERROR - [RANK 3] ...", "... on rank 3". Before the
 * match, a rank that follows a mark is the writer's; a word such as "from" would make it a peer's. */
static void find_named_rank(struct keel_line *line, const char *focus)
{
    int32_t *numbers = line->fields.number, rank;
    if (numbers[F_RANK] >= 0 || numbers[F_MEMBER] >= 0 || numbers[F_LOCAL] >= 0 || numbers[F_TASK] >= 0 ||
        (line->fields.flags & (LINE_CANN | LINE_SYSTEM)))
        return;
    for (const char *at = line->start + 1; at < line->end; at++) {
        const char *next = (*at | 0x20) == 'r' ? keel_read_rank(at, line->end, &rank) : NULL;
        if (!next || (next < line->end && keel_is_letter(*next)))
            continue;
        bool after_mark = !keel_is_name_char(at[-1]) && at[-1] != '/' &&
                          (at[-1] != ' ' || at < line->start + 2 || !keel_is_letter(at[-2]));
        if (at < focus && ends_with(line->start, at, "local_"))
            numbers[F_LOCAL] = rank;
        else if (ends_with(line->start, at, " on ") || ends_with(line->start, at, " on global ") ||
                 (at < focus && after_mark))
            numbers[F_MEMBER] = rank;
        else
            continue;
        return;
    }
}

/* An error that its writer says it works around is a warning, whatever its level. */
static bool is_handled(const struct keel_line *line)
{
    static const char *const words[] = {
        "etrying",     "ill retry",      "kipping",      "alling back",  "gnoring",  "ill try again",
        "rying again", "ill be retried", ", continuing", "; continuing", "on-fatal", "ttempting to recover"};
    for (size_t i = 0; i < KEEL_COUNT_OF(words); i++)
        if (memmem(line->start, (size_t)(line->end - line->start), words[i], strlen(words[i])))
            return true;
    return false;
}

/* A guess outranks the mere mark of an error, as in "Fatal error: cannot open file", but must not hide it. */
static bool is_marked_as_error(const struct keel_reader *reader, const struct keel_line *line)
{
    const struct keel_rules *rules = reader->logs->rules;
    KEEL_EACH (id, reader->candidates) {
        const struct keel_pattern *pattern = &rules->patterns.at[*id];
        if (rules->all.at[pattern->rule].role == ROLE_TROUBLE && keel_pattern_match(pattern, line, NULL))
            return true;
    }
    return false;
}

/* An error that no rule knows may still use a class's everyday words. */
static void keep_guess(struct keel_reader *reader, struct keel_line *line, int64_t number)
{
    const struct keel_rules *rules = reader->logs->rules;
    const char *focus;
    size_t kept = 0;
    KEEL_EACH (id, reader->candidates)
        if (rules->all.at[rules->patterns.at[*id].rule].role == ROLE_GUESS)
            reader->candidates.at[kept++] = *id;
    reader->candidates.count = kept;
    const struct keel_rule *guess = keel_take_line(reader, line, &focus);
    line->fields.flags &= ~(unsigned)LINE_SEVERE;
    if (guess)
        keel_keep(reader, guess, line, focus, number);
}

/* A progress bar ends no line, so the launcher's next words may share its line. */
static void keep_loading(struct keel_reader *reader, const struct keel_line *line, int64_t number)
{
    const struct keel_rules *rules = reader->logs->rules;
    KEEL_EACH (id, reader->candidates) {
        const struct keel_pattern *pattern = &rules->patterns.at[*id];
        const struct keel_rule *rule = &rules->all.at[pattern->rule];
        if (rule->role == ROLE_FACT && strcmp(rule->id, "training.loading") == 0 &&
            keel_pattern_match(pattern, line, NULL)) {
            keel_keep(reader, rule, line, line->start, number);
            return;
        }
    }
}

const struct keel_rule *keel_interpret_line(struct keel_reader *reader, struct keel_line *line,
                                            const char **focus)
{
    const struct keel_rule *rule = keel_take_line(reader, line, focus);
    if (!rule || rule->role == ROLE_HARMLESS || rule == reader->event)
        return rule;
    find_inner_rank(line, *focus);
    if (ends_with(line->start, line->end, "x across cluster]")) /* Ray's "[repeated 7x ..." */
        line->fields.flags |= LINE_OF_MANY;
    if (rule->role == ROLE_GUESS && !(line->fields.flags & LINE_MILD) && is_marked_as_error(reader, line))
        line->fields.flags |= LINE_SEVERE;
    if ((rule->role == ROLE_CAUSE || rule->role == ROLE_ERROR) && is_handled(line))
        line->fields.flags = (line->fields.flags & ~(unsigned)LINE_SEVERE) | LINE_MILD;
    KEEL_EACH (take, rule->takes)
        keel_pattern_match(take, line, &line->fields);
    if (rule->role == ROLE_CAUSE || rule->role == ROLE_ERROR || rule->role == ROLE_CRASH)
        find_named_rank(line, *focus);
    return rule;
}

void keel_judge_line(struct keel_reader *reader, struct keel_line *line, int64_t number)
{
    const char *focus;
    uint64_t writer = writer_of(&line->fields);
    const struct keel_rule *rule = keel_interpret_line(reader, line, &focus);
    if (rule)
        keel_note_taken(reader, rule, number);
    if (!rule || rule->role == ROLE_HARMLESS || keel_rules_ignore(reader->logs->rules, line))
        return;
    if (rule == reader->event) {
        keel_keep_event(reader, line, number);
        return;
    }
    struct keel_context *context = &reader->contexts[(writer >> 1) % KEEL_CONTEXTS];
    if (rule->role == ROLE_CONTEXT) {
        remember(context, writer, &line->fields, number);
        return;
    }
    if (rule->inherits && reaches(context, writer, number)) {
        inherit(context, &line->fields);
        context->writer = 0;
    }
    if (line->fields.list.length)
        keep_each_listed(reader, rule, line, focus, number);
    else
        keel_keep(reader, rule, line, focus, number);
    if (rule->role == ROLE_ERROR || rule->role == ROLE_ECHO)
        keep_guess(reader, line, number);
    else if (rule->role == ROLE_STOP || rule->role == ROLE_EXIT)
        keep_loading(reader, line, number);
}
