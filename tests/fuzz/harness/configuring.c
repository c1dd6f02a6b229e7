#include "harness/configuring.h"

#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

static struct {
    const struct input *input;
    struct memory_file files[MOST_PARTS]; /* made on first use */
    char **real_variables;
    int scontrol_output;
} world;

void world_enter(const struct input *input, char **variables)
{
    memset(&world, 0, sizeof world);
    world.input = input;
    world.real_variables = environ;
    environ = variables;
}

void world_leave(void)
{
    for (size_t i = 0; i < MOST_PARTS; i++)
        if (*world.files[i].path)
            close(world.files[i].fd);
    environ = world.real_variables;
    world.input = NULL;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_open(const char *path, int flags, ...);
int __wrap_open(const char *path, int flags, int mode);
int __wrap_access(const char *path, int mode);
int __wrap_getaddrinfo(const char *host, const char *service, const void *hints, void *found);
int __wrap_posix_spawn_file_actions_adddup2(void *actions, int fd, int new_fd);
int __wrap_posix_spawnp(pid_t *pid, const char *file, const void *actions, const void *attributes,
                        char *const *argv, char *const *variables);

int __wrap_access(const char *path, int mode)
{
    (void)mode;
    errno = ENOENT;
    return world.input && part_named(world.input, path) ? 0 : -1;
}

int __wrap_open(const char *path, int flags, int mode)
{
    if (!world.input)
        return __real_open(path, flags, mode);
    const struct part *part = part_named(world.input, path);
    errno = ENOENT;
    if (!part)
        return -1;
    struct memory_file *file = &world.files[part - world.input->parts];
    if (!*file->path)
        *file = memory_file_of(part->text, part->size);
    return __real_open(file->path, flags);
}

int __wrap_getaddrinfo(const char *host, const char *service, const void *hints, void *found)
{
    (void)host, (void)service, (void)hints, (void)found;
    return EAI_NONAME;
}

int __wrap_posix_spawn_file_actions_adddup2(void *actions, int fd, int new_fd)
{
    (void)actions, (void)new_fd;
    world.scontrol_output = fd;
    return 0;
}

int __wrap_posix_spawnp(pid_t *pid, const char *file, const void *actions, const void *attributes,
                        char *const *argv, char *const *variables)
{
    (void)pid, (void)actions, (void)attributes, (void)argv, (void)variables;
    const struct part *output = part_named(world.input, file);
    if (output && output->size <= PIPE_BUF)
        CHECK(write(world.scontrol_output, output->text, output->size) == (ssize_t)output->size);
    return ENOENT;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void check_value(const struct keel_config *config, const struct keel_setting *setting)
{
    static struct keel_config copy;
    char buffer[32], copied[32];
    const char *text = keel_setting_text(config, setting, buffer);
    CHECK(keel_setting_store(&copy, setting, text, "the copy", NULL) == KEEL_OK);
    CHECK(strcmp(keel_setting_text(&copy, setting, copied), text) == 0);
    if (setting->type->storage != KEEL_STORE_INT64)
        return;
    int64_t number = keel_setting_number(config, setting);
    CHECK((number >= setting->min && number <= setting->max) || number == KEEL_AUTO || number == KEEL_NEVER);
}

void check_values(const struct keel_config *config)
{
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (strcmp(keel_config_source(config, setting), "default") != 0)
            check_value(config, setting);
}
