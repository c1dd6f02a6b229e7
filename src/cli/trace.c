#include <string.h>

#include "base/allocate.h"
#include "cli/cli.h"
#include "diagnose/trace.h"

static const char help[] =
    "Usage: keel trace [-o FILE] PATH...\n"
    "Turn the ranks' records of their last collectives into a trace that Perfetto opens.\n"
    "A PATH is a file of records, or a folder to search; of several jobs the latest is shown.\n\n"
    "  -o, --output FILE  where to write it (default: standard output)\n";

static int export(char **paths, size_t count, const char *output)
{
    struct keel_trace *trace;
    struct keel_error err;
    if (count == 0)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "name the records to read: files, or the log directory");
    if (keel_trace_read(paths, count, &trace, &err) != KEEL_OK)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "%s", err.text);
    FILE *out = keel_cli_open_output(output);
    if (out)
        keel_trace_write(trace, out);
    keel_trace_free(trace);
    return out && keel_cli_close_output(out, output) ? 0 : KEEL_CLI_BAD_USAGE;
}

int keel_cli_trace(int argc, char **argv)
{
    const char *output = "-", *wants_help = NULL;
    const struct keel_cli_flag flags[] = {{"--output", true, &output}, {"-o", true, &output}, {0}};
    const struct keel_cli_flag helps[] = {{"--help", false, &wants_help}, {"-h", false, &wants_help}, {0}};
    size_t paths = 0;
    keel_set_status_out_of_memory(KEEL_CLI_BAD_USAGE);
    for (int at = 0, status; at < argc; at++) {
        if (argv[at][0] != '-')
            argv[paths++] = argv[at];
        else if ((status = keel_cli_read_flag(argc, argv, &at, flags, helps)) != 0)
            return status;
    }
    if (!wants_help)
        return export(argv, paths, output);
    fputs(help, stdout);
    return keel_cli_finish_output();
}
