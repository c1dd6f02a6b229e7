#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/asking.h"
#include "cli/cli.h"
#include "cli/inquiry.h"
#include "status/status.h"

static const char help[] =
    "Usage: keel status [FLAGS]\n"
    "Show what every rank of a running job is doing. Any of the job's machines can tell.\n\n" KEEL_ASKING_HELP
    "  --json          print the status as one line of JSON\n"
    "  --prometheus    print it as Prometheus metrics\n"
    "  --records       have each node save its ranks' last collectives, and print the files' paths\n"
    "  --watch         print it every second, until the job ends\n";

struct options {
    const char *json, *prometheus, *watch, *records;
};

static void print(const json_t *status, const struct options *options, bool again)
{
    bool is_screen = keel_cli_screen(stdout).colour;
    if (options->json) {
        json_dumpf(status, stdout, JSON_COMPACT | JSON_REAL_PRECISION(15));
        putchar('\n');
    } else if (options->prometheus) {
        keel_status_print_metrics(status, stdout);
    } else {
        fputs(options->watch && is_screen ? "\033[H\033[J" : again ? "\n" : "", stdout);
        keel_status_print_table(status, is_screen, stdout);
    }
}

static int save_records(const char *job_id)
{
    struct keel_error err;
    json_t *answer;
    if (keel_cli_ask(job_id, "records", NULL, &answer, &err) != KEEL_OK)
        return keel_cli_fail(KEEL_CLI_FAILED, "%s", err.text);
    const json_t *files = json_object_get(answer, "files");
    size_t saved = json_array_size(files),
           nodes = (size_t)json_integer_value(json_object_get(answer, "nodes"));
    for (size_t i = 0; i < saved; i++)
        puts(json_string_value(json_array_get(files, i)));
    json_decref(answer);
    if (saved < nodes)
        return keel_cli_fail(
            KEEL_CLI_FAILED,
            "%zu of %zu nodes did not answer in time, or cannot write to their log directory", nodes - saved,
            nodes);
    return keel_cli_finish_output();
}

/* A watch outlasts an agent that does not answer: that is when it is needed. */
static int show(const char *job_id, void *context)
{
    const struct options *options = context;
    if (options->records)
        return save_records(job_id);
    for (bool again = false;; again = true) {
        struct keel_error err;
        json_t *status;
        int rc = keel_cli_ask(job_id, "status", NULL, &status, &err);
        if (rc == KEEL_OK) {
            print(status, options, again);
            json_decref(status);
        } else if (rc == KEEL_EENDED || !again) {
            return keel_cli_fail(again ? 0 : KEEL_CLI_FAILED, "%s", err.text);
        } else {
            keel_cli_fail(0, "%s", err.text);
        }
        if ((rc = keel_cli_finish_output()) != 0 || !options->watch)
            return rc;
        sleep(1);
    }
}

static bool has_flag(int argc, char **argv, const char *flag)
{
    while (argc > 0 && !keel_spells(argv[argc - 1], strlen(argv[argc - 1]), flag))
        argc--;
    return argc > 0;
}

/* Before a job is looked for, so that bad usage is told whether or not one runs. */
static int refuse_clashes(int argc, char **argv)
{
    bool json = has_flag(argc, argv, "--json"), watch = has_flag(argc, argv, "--watch");
    bool prometheus = has_flag(argc, argv, "--prometheus");
    if (has_flag(argc, argv, "--records") && (json || watch || prometheus))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "--records goes with no other flag than --job");
    if (prometheus && (json || watch))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "--prometheus does not go with %s",
                             json ? "--json" : "--watch");
    return 0;
}

int keel_cli_status(int argc, char **argv)
{
    struct options options = {0};
    const struct keel_cli_flag flags[] = {{"--json", false, &options.json},
                                          {"--prometheus", false, &options.prometheus},
                                          {"--records", false, &options.records},
                                          {"--watch", false, &options.watch},
                                          {0}};
    int status = refuse_clashes(argc, argv);
    return status ? status : keel_cli_with_job(argc, argv, help, flags, show, &options);
}
