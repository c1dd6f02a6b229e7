#include "input.h"

#include <ctype.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "model.h"

#define USAGE "usage: keel-train FILE [--steps N]"
enum { BAD_USAGE = 2, DEFAULT_STEPS = 1500 };

static uint64_t parse_steps(const char *word)
{
    char *end;
    errno = 0;
    uint64_t steps = strtoull(word, &end, 10);
    if (!isdigit((unsigned char)*word) || *end || errno || steps == 0)
        errx(BAD_USAGE, "--steps takes a whole number from 1 up, not '%s'", word);
    return steps;
}

static void map_text(const char *path, struct input *input)
{
    struct stat file;
    int fd = open(path, O_RDONLY | O_NONBLOCK); /* A named pipe would wait here for a writer. */
    if (fd < 0 || fstat(fd, &file) != 0)
        err(BAD_USAGE, "cannot open %s", path);
    if (S_ISDIR(file.st_mode))
        errx(BAD_USAGE, "%s is a directory; name a text file", path);
    if (!S_ISREG(file.st_mode))
        errx(BAD_USAGE, "%s is not a regular file, and each rank has to read all of it", path);
    if (file.st_size <= CONTEXT)
        errx(BAD_USAGE, "%s is %s; training needs at least %d bytes", path,
             file.st_size ? "too short" : "empty", CONTEXT + 1);
    input->size = (size_t)file.st_size;
    input->text = mmap(NULL, input->size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (input->text == MAP_FAILED)
        err(BAD_USAGE, "cannot read %s", path);
    close(fd);
}

static _Noreturn void help(void)
{
    printf(USAGE "\n\n"
                 "Train a small language model on the bytes of FILE for N steps (default %d).\n"
                 "For 4 ranks, any of which you may kill: keel run -n 4 -- keel-train FILE\n",
           DEFAULT_STEPS);
    exit(0);
}

struct input input_read(int argc, char **argv)
{
    struct input input = {.steps = DEFAULT_STEPS};
    const char *path = NULL;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            help();
        else if (strcmp(argv[i], "--steps") == 0)
            input.steps = parse_steps(++i < argc ? argv[i] : "");
        else if (strncmp(argv[i], "--steps=", strlen("--steps=")) == 0)
            input.steps = parse_steps(argv[i] + strlen("--steps="));
        else if (argv[i][0] == '-' || path)
            errx(BAD_USAGE, "unexpected argument '%s'; " USAGE, argv[i]);
        else
            path = argv[i];
    }
    if (!path)
        errx(BAD_USAGE, "no file to train on; " USAGE);
    map_text(path, &input);
    return input;
}
