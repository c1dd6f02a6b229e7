#include "cli/inquiry.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/allocate.h"
#include "cli/cli.h"

enum { MOST_THREADS = 1024, USUAL_WIDTH = 120 };

struct words {
    char **paths, **rules, **ignores; /* each has room for every word */
    size_t path_count, rule_count, ignore_count;
    const char *threads, *help;
};

static int read_flag(int argc, char **argv, int *at, const struct keel_cli_flag *own, struct words *words)
{
    const char **rule = (const char **)&words->rules[words->rule_count];
    const char **ignore = (const char **)&words->ignores[words->ignore_count];
    const struct keel_cli_flag shared[] = {
        {"--rules", true, rule},         {"--ignore", true, ignore},  {"--threads", true, &words->threads},
        {"--help", false, &words->help}, {"-h", false, &words->help}, {0}};
    int status = keel_cli_read_flag(argc, argv, at, own, shared);
    words->rule_count += *rule != NULL;
    words->ignore_count += *ignore != NULL;
    return status;
}

static int read_words(int argc, char **argv, const struct keel_cli_flag *flags, struct words *words)
{
    int status = 0;
    bool only_paths = false;
    for (int at = 0; at < argc && status == 0; at++) {
        if (only_paths || argv[at][0] != '-' || !argv[at][1])
            words->paths[words->path_count++] = argv[at];
        else if (strcmp(argv[at], "--") == 0)
            only_paths = true;
        else
            status = read_flag(argc, argv, &at, flags, words);
    }
    return status;
}

static int describe(struct words *words, struct keel_inquiry *inquiry)
{
    char *end = NULL;
    long threads = words->threads ? strtol(words->threads, &end, 10) : 0;
    if (end && (*end || threads < 1 || threads > MOST_THREADS))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "--threads is \"%s\", but must be 1 to %d", words->threads,
                             MOST_THREADS);
    if (words->path_count == 0 && isatty(STDIN_FILENO))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "name the logs to read: files, folders or archives");
    if (words->path_count == 0)
        words->paths[words->path_count++] = "-";
    *inquiry = (struct keel_inquiry){.paths = words->paths,
                                     .path_count = words->path_count,
                                     .rule_files = words->rules,
                                     .ignore_files = words->ignores,
                                     .threads = (int)threads,
                                     .progress = isatty(STDERR_FILENO) ? stderr : NULL};
    return 0;
}

int keel_cli_inquire(int argc, char **argv, const char *help, const struct keel_cli_flag *flags,
                     int (*run)(struct keel_inquiry *inquiry, void *context), void *context)
{
    size_t room = (size_t)argc + 1;
    keel_set_status_out_of_memory(KEEL_CLI_BAD_USAGE); /* 1 would be a verdict */
    char **lists = calloc(3 * room, sizeof *lists);
    if (!lists)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "out of memory");
    struct words words = {.paths = lists, .rules = lists + room, .ignores = lists + 2 * room};
    struct keel_inquiry inquiry;
    int status = read_words(argc, argv, flags, &words);
    if (status == 0 && words.help) {
        fputs(help, stdout);
        status = keel_cli_finish_output();
    } else if (status == 0 && (status = describe(&words, &inquiry)) == 0) {
        status = run(&inquiry, context);
    }
    free(lists);
    return status;
}

struct keel_screen keel_cli_screen(FILE *stream)
{
    struct winsize size;
    const char *plain = getenv("NO_COLOR"), *kind = getenv("TERM");
    if (ioctl(fileno(stream), TIOCGWINSZ, &size) != 0)
        return (struct keel_screen){.width = USUAL_WIDTH};
    return (struct keel_screen){.width = size.ws_col ? size.ws_col : USUAL_WIDTH,
                                .colour = !(plain && *plain) && kind && strcmp(kind, "dumb") != 0};
}
