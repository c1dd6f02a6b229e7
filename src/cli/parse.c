#include <stdlib.h>

#include "cli/cli.h"
#include "cli/inquiry.h"

static const char help[] =
    "Usage: keel parse [FLAGS] PATH...\n"
    "Reduce one node's logs to a small file that `keel diagnose` takes in their place.\n\n"
    "  -o, --output FILE  where to write it (default: standard output)\n"
    "  --host NAME     the node that the logs are from, where their paths and lines do not "
    "say\n" KEEL_INQUIRY_HELP;

struct options {
    const char *output, *host;
};

/* The result is held back until all is read: the output may lie among the logs, and a failure must not
 * destroy an earlier one. */
static int parse(struct keel_inquiry *inquiry, void *context)
{
    const struct options *options = context;
    struct keel_error err;
    char *text = NULL;
    size_t length = 0;
    FILE *held = open_memstream(&text, &length), *out = NULL;
    if (!held)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "out of memory");
    int rc = keel_parse(inquiry, options->host, held, stderr, &err);
    if (fclose(held) != 0 || rc != KEEL_OK)
        keel_cli_fail(0, "%s", rc != KEEL_OK ? err.text : "out of memory");
    else if ((out = keel_cli_open_output(options->output)))
        fwrite(text, 1, length, out);
    free(text);
    return out && keel_cli_close_output(out, options->output) ? 0 : KEEL_CLI_BAD_USAGE;
}

int keel_cli_parse(int argc, char **argv)
{
    struct options options = {.output = "-"};
    const struct keel_cli_flag flags[] = {{"--output", true, &options.output},
                                          {"-o", true, &options.output},
                                          {"--host", true, &options.host},
                                          {0}};
    return keel_cli_inquire(argc, argv, help, flags, parse, &options);
}
