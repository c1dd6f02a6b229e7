#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "base/util.h"
#include "cli/asking.h"
#include "cli/cli.h"

static const char help[] =
    "Usage: keel ctl [--job ID] ACTION\n"
    "Tell a running job what to do, from any of its machines, and wait until it is done.\n\n"
    "  dump            save the last snapshot, and end the job with status 75\n"
    "  pause           stop between two steps\n"
    "  resume          go on after a pause\n"
    "  reconfigure     read mpi.conf again\n"
    "  migrate [NODE]  move a node's ranks to a spare node; NODE is its --node-rank (default: this one)\n"
    "  downgrade       go on without the ranks of lost nodes; not exact\n"
    "  upgrade         take those ranks back, on spare nodes; not exact\n"
    "  recover, retry, exit\n"
    "                  answer a job that waits for its manager's choice\n\n" KEEL_ASKING_HELP
    "  --no-wait       return once the job has taken the order; dump and reconfigure still wait\n";

static const struct action {
    const char *name;
    bool is_request;    /* of its own, and no order */
    const char *awaits; /* the event that shows it done */
    const char *so_already;
} actions[] = {
    {"dump", true, NULL, NULL},
    {"reconfigure", true, NULL, NULL},
    {"pause", false, "paused", "the job is paused already"},
    {"resume", false, NULL, "the job is not paused"},
    {"migrate", false, "recovered", NULL},
    {"downgrade", false, "recovered", NULL},
    {"upgrade", false, "recovered", "the job has all its ranks"},
    {"recover", false, "recovered", NULL},
    {"retry", false, "recovered", NULL},
    {"exit", false, NULL, NULL},
};

struct options {
    const struct action *action;
    const char *no_wait;
    json_int_t node; /* or -1 */
};

/* Returns the exit status, or -1 if the event settles nothing. A paused job takes no step, and so does not
 * call itself recovered: it is paused again. */
static int judge(const struct action *action, const json_t *event, bool *has_begun)
{
    const char *name = keel_text_at(event, "event");
    bool moves = strcmp(action->name, "migrate") == 0 || strcmp(action->name, "upgrade") == 0;
    if (strcmp(name, "cancelled") == 0 && strcmp(keel_text_at(event, "strategy"), action->name) == 0)
        return keel_cli_fail(KEEL_CLI_FAILED, "the job could not %s after all; its log says why",
                             action->name);
    if (strcmp(name, "ordered") == 0 && strcmp(keel_text_at(event, "strategy"), "resume") == 0 &&
        strcmp(action->name, "pause") == 0)
        return keel_cli_fail(KEEL_CLI_FAILED, "the job was told to resume before it had paused");
    *has_begun |= !moves || strcmp(name, "moved") == 0 || strcmp(name, "resized") == 0;
    if (!*has_begun)
        return -1;
    if (strcmp(name, "paused") == 0)
        printf("paused before step %lld\n", keel_number_at(event, "step"));
    else if (strcmp(name, action->awaits) == 0)
        printf("training again from step %lld\n", keel_number_at(event, "step"));
    else
        return -1;
    return keel_cli_finish_output();
}

static int await(const char *job_id, const struct action *action, json_int_t after)
{
    bool has_begun = false;
    int status = -1;
    while (status < 0) {
        struct keel_error err;
        json_t *answer;
        if (keel_cli_ask(job_id, "events", json_pack("{s:I}", "after", after), &answer, &err) != KEEL_OK)
            return keel_cli_fail(KEEL_CLI_FAILED, "%s", err.text);
        const json_t *events = json_object_get(answer, "events");
        for (size_t i = 0; status < 0 && i < json_array_size(events); i++)
            status = judge(action, json_array_get(events, i), &has_begun);
        if (status < 0 && json_object_get(answer, "status"))
            status = keel_cli_fail(KEEL_CLI_FAILED, "the job ended first, with status %lld",
                                   keel_number_at(answer, "status"));
        after = keel_number_at(answer, "next");
        json_decref(answer);
    }
    return status;
}

static int tell(const char *job_id, void *context)
{
    const struct options *options = context;
    const struct action *action = options->action;
    struct keel_error err;
    json_t *answer, *fields = action->is_request ? NULL : json_pack("{s:s}", "strategy", action->name);
    if (options->node >= 0)
        json_object_set_new(fields, "node", json_integer(options->node));
    if (keel_cli_order(job_id, action->is_request ? action->name : "order", fields, &answer, &err) != KEEL_OK)
        return keel_cli_fail(KEEL_CLI_FAILED, "%s", err.text);
    bool so_already = json_is_false(json_object_get(answer, "changed"));
    json_int_t after = keel_number_at(answer, "next");
    if (*keel_text_at(answer, "path"))
        printf("saved step %lld in %s\n", keel_number_at(answer, "step"), keel_text_at(answer, "path"));
    else if (*keel_text_at(answer, "message") || so_already)
        puts(so_already && action->so_already ? action->so_already : keel_text_at(answer, "message"));
    json_decref(answer);
    return action->awaits && !so_already && !options->no_wait ? await(job_id, action, after)
                                                              : keel_cli_finish_output();
}

static int read_action(const char *word, struct options *options)
{
    struct keel_suggestion suggestion = {.typed = word};
    for (size_t i = 0; i < KEEL_COUNT_OF(actions); i++) {
        keel_suggestion_offer(&suggestion, actions[i].name);
        if (strcmp(word, actions[i].name) == 0)
            options->action = &actions[i];
    }
    if (options->action)
        return 0;
    if (suggestion.nearest)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unknown action \"%s\"; did you mean `keel ctl %s`?", word,
                             suggestion.nearest);
    return keel_cli_fail(
        KEEL_CLI_BAD_USAGE,
        "unknown action \"%s\"; dump saves and ends a job, and `keel ctl --help` lists the others", word);
}

static int read_word(const char *word, struct options *options)
{
    char *end;
    if (!options->action)
        return read_action(word, options);
    if (strcmp(options->action->name, "migrate") != 0 || options->node >= 0)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unexpected \"%s\"; a job is named with --job", word);
    options->node = strtoll(word, &end, 10);
    return *end || end == word || options->node < 0
               ? keel_cli_fail(KEEL_CLI_BAD_USAGE, "\"%s\" is no node: give its --node-rank", word)
               : 0;
}

int keel_cli_ctl(int argc, char **argv)
{
    struct options options = {.node = -1};
    const struct keel_cli_flag flags[] = {{"--no-wait", false, &options.no_wait}, {0}};
    int kept = 0, status = 0;
    bool wants_help = false;
    for (int at = 0; at < argc && status == 0; at++) {
        wants_help |= strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0;
        if (argv[at][0] == '-' || (kept > 0 && strcmp(argv[kept - 1], "--job") == 0))
            argv[kept++] = argv[at];
        else
            status = read_word(argv[at], &options);
    }
    if (status == 0 && !options.action && !wants_help)
        status = keel_cli_fail(KEEL_CLI_BAD_USAGE,
                               "say what the job is to do; `keel ctl --help` lists the actions");
    return status ? status : keel_cli_with_job(kept, argv, help, flags, tell, &options);
}
