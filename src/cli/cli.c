#include "cli/cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

int keel_cli_fail(int status, const char *format, ...)
{
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "keel: %s\n", message);
    return status;
}

int keel_cli_finish_output(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return keel_cli_fail(KEEL_CLI_FAILED, "cannot write to standard output: %s", strerror(errno));
    return 0;
}

FILE *keel_cli_open_output(const char *path)
{
    FILE *out = strcmp(path, "-") == 0 ? stdout : fopen(path, "we");
    if (!out)
        keel_cli_fail(0, "cannot write %s: %s", path, strerror(errno));
    return out;
}

bool keel_cli_close_output(FILE *out, const char *path)
{
    if (out == stdout)
        return keel_cli_finish_output() == 0;
    bool failed = ferror(out);
    if (fclose(out) == 0 && !failed)
        return true;
    keel_cli_fail(0, "cannot write %s: %s", path, strerror(errno));
    return false;
}

static const struct keel_cli_flag *find_flag(const struct keel_cli_flag *flags, const char *word,
                                             struct keel_suggestion *suggestion)
{
    for (; flags->name; flags++) {
        if (keel_spells(word, strcspn(word, "="), flags->name))
            return flags;
        if (flags->name[1] == '-') /* any letter is near any other */
            keel_suggestion_offer(suggestion, flags->name);
    }
    return NULL;
}

int keel_cli_read_flag(int argc, char **argv, int *at, const struct keel_cli_flag *own,
                       const struct keel_cli_flag *shared)
{
    const char *word = argv[*at], *equals = strchr(word, '=');
    struct keel_suggestion suggestion = {.typed = word};
    const struct keel_cli_flag *flag = find_flag(own, word, &suggestion);
    if (!flag && !(flag = find_flag(shared, word, &suggestion)))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unknown flag %s; %s%s", word,
                             suggestion.nearest ? "the nearest is " : "--help lists the flags",
                             suggestion.nearest ? suggestion.nearest : "");
    if (flag->takes_value ? (equals ? !equals[1] : *at + 1 == argc) : equals != NULL)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "%s %s value", flag->name,
                             flag->takes_value ? "needs a" : "takes no");
    *flag->value = !flag->takes_value ? flag->name : equals ? equals + 1 : argv[++*at];
    return 0;
}
