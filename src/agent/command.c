#include "agent/command.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"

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

static const char *advice_for(const char *name)
{
    int cause = obstacle(name);
    if (cause == EACCES)
        return "; the file in this directory is not executable, so put its interpreter before it";
    return cause == 0 ? "; put ./ before it to run the file in this directory" : "";
}

static int find_program(const char *name, char **path_out, struct keel_error *err)
{
    if (!strchr(name, '/')) {
        if ((*path_out = search_path(name)))
            return KEEL_OK;
        return keel_fail(err, KEEL_EINVAL, "cannot run %s: command not found%s", *name ? name : "\"\"",
                         advice_for(name));
    }
    int cause = obstacle(name);
    if (cause)
        return keel_fail(err, KEEL_EINVAL, "cannot run %s: %s", name, strerror(cause));
    return (*path_out = strdup(name)) ? KEEL_OK : keel_fail_nomem(err);
}

/* The interpreter of the environment that this program is installed in, or of the checkout that built it. */
static char *own_python(void)
{
    /* From the folder above the program's. */
    static const struct {
        const char *sign, *python;
    } homes[] = {
        {"pyvenv.cfg", "bin/python3"},
        {"conda-meta", "bin/python3"},
        {"CMakeCache.txt", "../.venv/bin/python"},
    };
    char home[PATH_MAX], path[PATH_MAX];
    ssize_t size = readlink("/proc/self/exe", home, sizeof home - 1);
    home[size > 0 ? size : 0] = '\0';
    const char *top = dirname(dirname(home));
    for (size_t i = 0; i < KEEL_COUNT_OF(homes); i++)
        if (snprintf(path, sizeof path, "%s/%s", top, homes[i].sign) < PATH_MAX && access(path, F_OK) == 0 &&
            snprintf(path, sizeof path, "%s/%s", top, homes[i].python) < PATH_MAX && obstacle(path) == 0)
            return strdup(path);
    return NULL;
}

static char *choose_python(const struct keel_config *config)
{
    const char *conda = getenv("CONDA_DEFAULT_ENV");
    bool activated = getenv("VIRTUAL_ENV") || (conda && strcmp(conda, "base") != 0);
    if (*config->python)
        return strdup(config->python);
    char *python = activated ? NULL : own_python();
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
