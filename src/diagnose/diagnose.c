#include "diagnose/diagnose.h"

#include <string.h>

#include "base/json.h"
#include "diagnose/verdict.h"

static int load_rules(const struct keel_inquiry *inquiry, struct keel_rules *rules, struct keel_error *err)
{
    int rc = keel_rules_add_builtin(rules, err);
    for (char *const *path = inquiry->rule_files; path && *path && rc == KEEL_OK; path++)
        rc = keel_rules_add_file(rules, *path, err);
    for (char *const *path = inquiry->ignore_files; path && *path && rc == KEEL_OK; path++)
        rc = keel_rules_add_ignores(rules, *path, err);
    return rc;
}

/* "No fault found" in no logs at all would be a lie. */
static int require_content(const struct keel_logs *logs, struct keel_error *err)
{
    const struct keel_source *troubled = NULL;
    KEEL_EACH (source, logs->sources) {
        if (source->bytes > 0)
            return KEEL_OK;
        troubled = !troubled && source->problem ? source : troubled;
    }
    if (troubled)
        return keel_fail(err, KEEL_EINVAL, "found no log to read; %s: %s", troubled->name, troubled->problem);
    return keel_fail(err, KEEL_EINVAL, "found no log to read: the input is empty");
}

static int read_logs(const struct keel_inquiry *inquiry, struct keel_rules *rules, struct keel_logs *logs,
                     struct keel_error *err)
{
    struct keel_read_options options = {.threads = inquiry->threads, .progress = inquiry->progress};
    int rc = load_rules(inquiry, rules, err);
    logs->rules = rules;
    if (rc == KEEL_OK)
        rc = keel_logs_read(logs, inquiry->paths, inquiry->path_count, &options, err);
    return rc == KEEL_OK ? require_content(logs, err) : rc;
}

static json_t *reason(struct keel_logs *logs, bool charts)
{
    struct keel_case c = {.logs = logs, .rules = logs->rules};
    struct keel_verdict verdict;
    keel_read_paths(&c);
    keel_settle_places(&c);
    keel_complete_times(&c);
    keel_keep_last_attempt(&c);
    keel_compare_npu_info(&c);
    keel_identify(&c);
    keel_align_clocks(&c);
    keel_settle_standing(&c);
    keel_reach_verdict(&c, &verdict);
    json_t *story = keel_tell_story(&c, &verdict);
    if (charts)
        keel_add_charts(&c, &verdict, story);
    keel_verdict_free(&verdict);
    keel_case_free(&c);
    return story;
}

/* The fault may be in the very file that only a later release reads. */
static int refuse_blind_verdict(const struct keel_logs *logs, const json_t *diagnosis, struct keel_error *err)
{
    KEEL_EACH (source, logs->sources)
        if (source->problem && strstr(source->problem, KEEL_TOO_NEW) &&
            strcmp(keel_text_at(diagnosis, "class"), "none") == 0)
            return keel_fail(err, KEEL_EINVAL, "%s: %s", source->name, source->problem);
    return KEEL_OK;
}

int keel_diagnose(const struct keel_inquiry *inquiry, json_t **diagnosis, struct keel_error *err)
{
    struct keel_rules rules = {0};
    struct keel_logs logs = {0};
    int rc = read_logs(inquiry, &rules, &logs, err);
    if (rc == KEEL_OK && !(*diagnosis = reason(&logs, inquiry->charts)))
        rc = keel_fail_nomem(err);
    if (rc == KEEL_OK && (rc = refuse_blind_verdict(&logs, *diagnosis, err)) != KEEL_OK)
        json_decref(*diagnosis);
    keel_logs_free(&logs);
    keel_rules_free(&rules);
    return rc;
}

int keel_parse(const struct keel_inquiry *inquiry, const char *host, FILE *out, FILE *messages,
               struct keel_error *err)
{
    struct keel_rules rules = {0};
    struct keel_logs logs = {0};
    int rc = read_logs(inquiry, &rules, &logs, err);
    if (rc == KEEL_OK) {
        keel_digest_write(&logs, host, out);
        KEEL_EACH (source, logs.sources)
            if (source->problem)
                fprintf(messages, "keel: not read in full: %s: %s\n", source->name, source->problem);
    }
    keel_logs_free(&logs);
    keel_rules_free(&rules);
    return rc;
}
