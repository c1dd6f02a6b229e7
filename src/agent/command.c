#include "agent/command.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

/* 0, or the errno that running the file would give. */
static int obstacle(const char *path)
{
    struct stat file;
    if (stat(path, &file) < 0 || access(path, X_OK) < 0)
        return errno;
    return S_ISDIR(file.st_mode) ? EISDIR : 0;
}

static char *search_path(const char *name)
{
    const char *dirs = getenv("PATH");
    char path[PATH_MAX];
    for (const char *dir = dirs ? dirs : "/usr/bin:/bin", *end;; dir = end + 1) {
        end = strchrnul(dir, ':');
        snprintf(path, sizeof path, "%.*s%s%s", (int)(end - dir), dir, end > dir ? "/" : "./", name);
        if (obstacle(path) == 0)
            return strdup(path);
        if (!*end)
            return NULL;
    }
}

static int find_program(const char *name, char **path_out, struct keel_error *err)
{
    if (!strchr(name, '/')) {
        if ((*path_out = search_path(name)))
            return KEEL_OK;
        return keel_fail(err, KEEL_EINVAL, "cannot run %s: command not found%s", *name ? name : "\"\"",
                         obstacle(name) == 0 ? "; put ./ before it to run the file in this directory" : "");
    }
    int cause = obstacle(name);
    if (cause)
        return keel_fail(err, KEEL_EINVAL, "cannot run %s: %s", name, strerror(cause));
    return (*path_out = strdup(name)) ? KEEL_OK : keel_fail_nomem(err);
}

/* The environment that `make python` made, if this is a checkout's build/bin/keel. */
static char *checkout_python(void)
{
    char path[PATH_MAX], *python;
    ssize_t size = readlink("/proc/self/exe", path, sizeof path - 1);
    path[size > 0 ? size : 0] = '\0';
    for (int up = 0; up < 3; up++) {
        char *slash = strrchr(path, '/');
        if (!slash)
            return NULL;
        *slash = '\0';
    }
    if (asprintf(&python, "%s/.venv/bin/python", path) < 0)
        return NULL;
    if (obstacle(python) == 0)
        return python;
    free(python);
    return NULL;
}

static char *choose_python(const struct keel_config *config)
{
    const char *conda = getenv("CONDA_DEFAULT_ENV");
    bool activated = getenv("VIRTUAL_ENV") || (conda && strcmp(conda, "base") != 0);
    if (*config->python)
        return strdup(config->python);
    char *python = activated ? NULL : checkout_python();
    return python ? python : strdup("python3");
}

static bool is_python(const char *program)
{
    const char *slash = strrchr(program, '/'), *name = slash ? slash + 1 : program;
    return strncmp(name, "python", 6) == 0 && name[6 + strspn(name + 6, "0123456789.t")] == '\0';
}

/* Skip the interpreter's options that apply to a warm spare just as they would to the script. */
static int find_script(char **argv)
{
    for (int i = 1; argv[i]; i++) {
        const char *word = argv[i];
        if (word[0] != '-')
            return i;
        if (strcmp(word, "-m") == 0)
            return argv[i + 1] ? i : 0;
        if (word[1] == 'W' || word[1] == 'X') {
            if (!word[2] && !argv[++i])
                return 0;
        } else if (!word[1] || word[1 + strspn(word + 1, "uOBbsEq")] != '\0') {
            return 0;
        }
    }
    return 0;
}

static bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

static int build_argv(struct keel_command *command, const struct keel_config *config, char **words,
                      struct keel_error *err)
{
    size_t count = 0;
    while (words[count])
        count++;
    char **next = command->argv = calloc(count + 3, sizeof *command->argv);
    if (!next)
        return keel_fail_nomem(err);
    if (config->module || (!config->no_python && ends_with(words[0], ".py"))) {
        if (!(*next++ = command->python = choose_python(config)))
            return keel_fail_nomem(err);
        if (config->module)
            *next++ = "-m";
    }
    memcpy(next, words, count * sizeof *words);
    return KEEL_OK;
}

int keel_command_resolve(struct keel_command *command, const struct keel_config *config, char **words,
                         struct keel_error *err)
{
    *command = (struct keel_command){0};
    if (!words[0])
        return keel_fail(err, KEEL_EINVAL, "no command to run");
    int rc = build_argv(command, config, words, err);
    if (rc != KEEL_OK || (rc = find_program(command->argv[0], &command->program, err)) != KEEL_OK)
        return rc;
    command->script = command->python || is_python(command->argv[0]) ? find_script(command->argv) : 0;
    const char *script = command->argv[command->script];
    if (command->script && strcmp(script, "-m") != 0 && access(script, R_OK) < 0)
        return keel_fail(err, KEEL_EINVAL, "cannot run %s: %s", script, strerror(errno));
    return KEEL_OK;
}

void keel_command_free(struct keel_command *command)
{
    free(command->argv);
    free(command->program);
    free(command->python);
}
