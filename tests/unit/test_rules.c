/* The built-in rules against their own examples, and the reading of single lines. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "diagnose/libraries.h"
#include "diagnose/reader.h"

static struct keel_rules rules;

static const struct keel_rule *rule_for(const char *text)
{
    struct keel_logs logs = {.rules = &rules};
    struct keel_reader *reader = keel_allocate(1, sizeof *reader);
    struct keel_line line;
    const char *focus;
    reader->logs = &logs;
    keel_line_read(&line, text, text + strlen(text));
    for (uint32_t i = 0; i < rules.patterns.count; i++)
        if (keel_pattern_match(&rules.patterns.at[i], &line, NULL))
            KEEL_PUSH(reader->candidates, i);
    const struct keel_rule *rule = keel_take_line(reader, &line, &focus);
    free(reader->candidates.at);
    free(reader);
    return rule;
}

static void each_example_goes_to_its_own_rule(void **state)
{
    (void)state;
    int wrong = 0;
    KEEL_EACH (pattern, rules.patterns)
        if (rules.all.at[pattern->rule].examples.count == 0)
            fail_msg("%s has no example", rules.all.at[pattern->rule].id);
    KEEL_EACH (rule, rules.all) {
        KEEL_EACH (example, rule->examples) {
            struct keel_line line = {.start = *example, .message = *example, .end = strchr(*example, '\0')};
            const struct keel_rule *taker =
                rule->role == ROLE_TOPIC ? keel_rules_topic(&rules, &line) : rule_for(*example);
            if (taker != rule)
                print_error("%s: its example goes to %s\n", rule->id, taker ? taker->id : "no rule");
            wrong += taker != rule;
        }
    }
    assert_int_equal(wrong, 0);
}

static void count_hit(void *context, uint32_t pattern, const char *at)
{
    (void)at;
    ((int *)context)[pattern]++;
}

static void every_anchor_is_found_at_every_alignment(void **state)
{
    struct keel_search *search;
    (void)state;
    assert_int_equal(
        keel_search_create(&rules.patterns, (struct keel_span){"Engine iteration", 16}, &search, NULL),
        KEEL_OK);
    struct keel_searcher *searcher = keel_searcher_create(search);
    int *hits = keel_allocate(rules.patterns.count, sizeof *hits);
    for (size_t i = 0; i < rules.patterns.count; i++) {
        struct keel_span anchor = rules.patterns.at[i].anchor;
        for (size_t lead = 0; lead < 8; lead++) {
            size_t length = lead + anchor.length + (lead < 4 ? 0 : 400); /* the vector loop needs room */
            char *text = keel_allocate(length, 1);
            memcpy(text + lead, anchor.at, anchor.length);
            hits[i] = 0;
            assert_true(keel_search(searcher, (struct keel_span){text, length}, count_hit, hits));
            assert_int_equal(hits[i], 1);
            free(text);
        }
    }
    free(hits);
    keel_searcher_destroy(searcher);
    keel_search_destroy(search);
}

static void rules_name_their_source_and_only_what_exists(void **state)
{
    (void)state;
    bool matched[CLASS_COUNT] = {[CLASS_NONE] = true};
    KEEL_EACH (rule, rules.all) {
        char list[512], *rest = list;
        snprintf(list, sizeof list, "%s", rule->causes ? rule->causes : "nothing");
        for (const char *id; (id = strsep(&rest, " "));)
            if (strcmp(id, "nothing") != 0 && !keel_rules_find(&rules, id))
                fail_msg("%s names %s, which does not exist", rule->id, id);
        assert_non_null(rule->from);
        matched[rule->class] |= rule->examples.count > 0;
    }
    for (enum keel_class class = 0; class < CLASS_COUNT; class ++) {
        assert_true(matched[class]);
        assert_non_null(keel_rules_of_class(&rules, class)->advice);
    }
}

static void describe(const struct keel_line *line, char *text, size_t size)
{
    FILE *out = fmemopen(text, size, "w");
    for (int f = 0; f < F_COUNT; f++)
        if (line->fields.number[f] != KEEL_NONE)
            fprintf(out, "%s=%d ", keel_number_names[f], line->fields.number[f]);
    for (int w = 0; w < W_COUNT; w++)
        if (line->fields.word[w].length)
            fprintf(out, "%s=%.*s ", keel_word_names[w], (int)line->fields.word[w].length,
                    line->fields.word[w].at);
    fprintf(out, "%s%s| %s", line->fields.flags & LINE_SYSTEM ? "system " : "",
            line->fields.flags & LINE_MILD ? "mild " : "", line->message);
    fclose(out);
}

static void prefixes_are_read_in_any_stack(void **state)
{
    static const char *const lines[][2] = {
        {" 1: [default2]:[rank10]: KeyError: 1", "rank=10 local=2 task=1 | KeyError: 1"},
        {"gn-7: [rank3]:[W1203 08:21:40.5869 a.cpp:4] [PG ID 2 Rank 1] x",
         "rank=3 member=1 host=gn-7 mild | x"},
        {"fd00::2: [rank3]: x", "rank=3 host=fd00::2 | x"},
        {"[1,12]<stderr>:[n1:4121] x", "task=12 pid=4121 host=n1 | x"},
        {"(Worker pid=12, ip=fd00::2) x", "pid=12 host=fd00::2 | x"},
        {"(VllmWorker rank=1 pid=12) ERROR 08-14 21:03:11 a.py:255] x", "rank=1 pid=12 | x"},
        {"[pod/job-worker-1/main] 2025-03-01T10:00:00.1Z x", "host=job-worker-1 | x"},
        {"2025-03-01T10:00:00.1Z stderr F [rank0]: x", "rank=0 | x"},
        {"n1:71:90 [3] NCCL INFO x", "pid=71 host=n1 mild | NCCL INFO x"},
        {"Mar  4 10:15:02 n7 kernel: [ 881.100000] x", "host=n7 system | x"},
        {"[Tue Mar  4 10:15:02 2025] x", "system | x"},
        {" 45%|####| 14/31 [00:13<00:15, 1.1it/s][rank1]: x", "rank=1 | x"},
        {"[train.py:1200] srun: error: x", "| x"},
        {"[", "| ["},
    };
    (void)state;
    for (size_t i = 0; i < KEEL_COUNT_OF(lines); i++) {
        struct keel_line line;
        char text[256];
        keel_line_read(&line, lines[i][0], lines[i][0] + strlen(lines[i][0]));
        describe(&line, text, sizeof text);
        assert_string_equal(text, lines[i][1]);
    }
}

static void all_stamps_give_the_same_time(void **state)
{
    static const char *const stamps[] = {"2024-03-04-10:15:02.000.456", "2024/03/04 10:15:02.000456",
                                         "2024-03-04T10:15:02+08:00",   "2024-03-04_10:15:02",
                                         "03/04/2024 10:15:02",         "Mon Mar  4 10:15:02 2024",
                                         "2024-03-04 10:15:02,000"};
    (void)state;
    for (size_t i = 0; i < KEEL_COUNT_OF(stamps); i++) {
        int64_t time = 0;
        const char *end = stamps[i] + strlen(stamps[i]);
        assert_ptr_equal(keel_read_stamp(stamps[i], end, &time), end);
        assert_int_equal(time, INT64_C(1709547302000));
    }
}

/* Each prefix of each example lies in memory of its own size, so that a sanitizer sees any overrun. */
static void cut_lines_are_read_within_bounds(void **state)
{
    (void)state;
    KEEL_EACH (pattern, rules.patterns) {
        const char *example = rules.all.at[pattern->rule].examples.at[0];
        for (size_t length = 1; length <= strlen(example); length++) {
            char *copy = memcpy(keel_reallocate(NULL, length), example, length);
            struct keel_line line;
            keel_line_read(&line, copy, copy + length);
            keel_pattern_match(pattern, &line, &line.fields);
            assert_in_range(line.message - copy, 0, length);
            free(copy);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_example_goes_to_its_own_rule),
        cmocka_unit_test(every_anchor_is_found_at_every_alignment),
        cmocka_unit_test(rules_name_their_source_and_only_what_exists),
        cmocka_unit_test(prefixes_are_read_in_any_stack),
        cmocka_unit_test(all_stamps_give_the_same_time),
        cmocka_unit_test(cut_lines_are_read_within_bounds),
    };
    struct keel_error err;
    if (keel_libraries_load(&err) != KEEL_OK || keel_rules_add_builtin(&rules, &err) != KEEL_OK) {
        puts(err.text);
        return 1;
    }
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    keel_rules_free(&rules);
    return failed;
}
