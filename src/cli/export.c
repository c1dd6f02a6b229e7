#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "checkpoint/files.h"
#include "cli/cli.h"

#define USAGE "keel export CHECKPOINT FILE"

static const char help[] = "Usage: " USAGE "\n"
                           "Check a checkpoint, and join its shards into one plain safetensors file.\n"
                           "Given a directory of checkpoints, it takes the newest whole one.\n";

static int export_one(const char *path, const char *file, struct keel_error *err)
{
    struct keel_checkpoint *checkpoint = NULL;
    int rc = keel_checkpoint_open(path, &checkpoint, err);
    if (rc == KEEL_OK && (rc = keel_checkpoint_export(checkpoint, file, err)) == KEEL_OK)
        printf("exported %s, at step %ju, to %s\n", path, (uintmax_t)checkpoint->step, file);
    keel_checkpoint_close(checkpoint);
    return rc;
}

static int export_newest(const char *dir, const char *file, struct keel_error *err)
{
    char path[PATH_MAX];
    struct keel_listed *list;
    size_t count;
    int rc = keel_checkpoints_list(dir, &list, &count, err);
    if (rc != KEEL_OK)
        return rc;
    rc = KEEL_EINVAL;
    for (size_t i = 0; rc == KEEL_EINVAL && i < count; i++)
        if ((rc = keel_path(path, err, "%s/%s", dir, list[i].name)) == KEEL_OK &&
            (rc = export_one(path, file, err)) == KEEL_EINVAL)
            keel_cli_fail(0, "%s", err->text);
    free(list);
    return rc == KEEL_EINVAL ? keel_fail(err, rc, "%s holds no %scheckpoint", dir, count ? "whole " : "")
                             : rc;
}

static int export(const char *path, const char *file)
{
    struct keel_error err;
    struct stat found;
    if (stat(path, &found) < 0)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISDIR(found.st_mode))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "%s is a file; name the checkpoint's directory", path);
    /* The file is put in place by a rename, which would replace a device too. */
    if (stat(file, &found) == 0 && !S_ISREG(found.st_mode))
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "%s is not a plain file; name the file to write", file);
    int rc = keel_is_checkpoint(path) ? export_one(path, file, &err) : export_newest(path, file, &err);
    return rc == KEEL_OK ? keel_cli_finish_output() : keel_cli_fail(KEEL_CLI_FAILED, "%s", err.text);
}

int keel_cli_export(int argc, char **argv)
{
    for (int at = 0; at < argc; at++) {
        if (strcmp(argv[at], "--help") == 0 || strcmp(argv[at], "-h") == 0) {
            fputs(help, stdout);
            return keel_cli_finish_output();
        }
        if (argv[at][0] == '-')
            return keel_cli_fail(KEEL_CLI_BAD_USAGE, "unknown flag %s; name the file second: " USAGE,
                                 argv[at]);
    }
    if (argc != 2)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "name a checkpoint and a file: " USAGE);
    return export(argv[0], argv[1]);
}
