#include <event2/event.h>
#include <jansson.h>
#include <keel/keel.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/allocate.h"
#include "base/text.h"
#include "base/util.h"
#include "cli/cli.h"

static const struct command {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *summary;
} commands[] = {
    {"run", keel_cli_run, "start a job and keep it alive"},
    {"status", keel_cli_status, "show what every rank of a running job is doing"},
    {"ctl", keel_cli_ctl, "tell a running job to save, pause, resume or move"},
    {"export", keel_cli_export, "join a checkpoint's shards into one plain safetensors file"},
    {"config", keel_cli_config, "show every setting, its value and where that came from"},
    {"diagnose", keel_cli_diagnose, "read a job's logs: say why it failed, and which rank is to blame"},
    {"parse", keel_cli_parse, "reduce a node's logs to a small file for `keel diagnose`"},
    {"trace", keel_cli_trace, "turn the records of the ranks' last collectives into a trace for Perfetto"},
};

static void print_usage(FILE *out)
{
    fputs("Usage: keel COMMAND [ARGUMENTS]\n"
          "Keel keeps a distributed job alive, and says why when it cannot.\n\n"
          "Commands:\n",
          out);
    for (size_t i = 0; i < KEEL_COUNT_OF(commands); i++)
        fprintf(out, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\n`keel COMMAND --help` describes a command; `keel --version` prints the release.\n", out);
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; i < KEEL_COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0)
            return &commands[i];
    return NULL;
}

/* A flag or a file, as torchrun and mpirun take them. */
static bool belongs_to_run(const char *word)
{
    return word[0] == '-' || strpbrk(word, "./");
}

static int refuse_unknown(const char *name)
{
    struct keel_suggestion suggestion = {.typed = strcasecmp(name, "-v") == 0 ? "--version" : name};
    for (size_t i = 0; i < KEEL_COUNT_OF(commands) && !belongs_to_run(name); i++)
        keel_suggestion_offer(&suggestion, commands[i].name);
    keel_suggestion_offer(&suggestion, "--help");
    keel_suggestion_offer(&suggestion, "--version");
    if (suggestion.nearest)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unknown command \"%s\"; did you mean `keel %s`?", name,
                             suggestion.nearest);
    if (belongs_to_run(name))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE,
                             "unknown command \"%s\"; to start a job, use `keel run %s ...`", name, name);
    return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unknown command \"%s\"; `keel --help` lists the commands",
                         name);
}

static void *allocate(size_t size)
{
    return keel_reallocate(NULL, size);
}

static void *reallocate_for_openssl(void *memory, size_t size, const char *file, int line)
{
    (void)file, (void)line;
    return keel_reallocate(memory, size);
}

static void *allocate_for_openssl(size_t size, const char *file, int line)
{
    return reallocate_for_openssl(NULL, size, file, line);
}

/* Without memory, Jansson reports bad input, libevent loses a timer or a message, and OpenSSL crashes or
 * blames the peer. */
static void lend_allocator(void)
{
    json_set_alloc_funcs(allocate, free);
    event_set_mem_functions(allocate, keel_reallocate, free);
    CRYPTO_set_mem_functions(allocate_for_openssl, reallocate_for_openssl, NULL);
}

int main(int argc, char **argv)
{
    lend_allocator();
    if (argc < 2) {
        print_usage(stderr);
        return KEEL_CLI_BAD_USAGE;
    }
    const char *name = argv[1];
    const struct command *command = find_command(name);
    if (command)
        return command->run(argc - 2, argv + 2);
    if (strcmp(name, "help") == 0 && argc > 2) {
        command = find_command(argv[2]);
        return command ? command->run(1, (char *[]){"--help", NULL}) : refuse_unknown(argv[2]);
    }
    if (strcmp(name, "courier") == 0) /* the agent's own, and not listed */
        return keel_cli_courier(argc - 2, argv + 2);
    if (strcmp(name, "pmi") == 0) /* likewise */
        return keel_cli_pmi(argc - 2, argv + 2);
    if (strcmp(name, "adopt") == 0) /* libkeel's own */
        return keel_cli_adopt(argc - 2, argv + 2);
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
        print_usage(stdout);
    else if (strcmp(name, "--version") == 0)
        printf("keel %s\n", keel_version());
    else
        return refuse_unknown(name);
    return keel_cli_finish_output();
}
