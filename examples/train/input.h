/* The command line, and the text that it names. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct input {
    uint64_t steps;
    const uint8_t *text; /* valid until the process ends */
    size_t size;         /* more than CONTEXT */
};

/* Exits after --help, and with a message and status 2 if an argument or the file will not do. */
struct input input_read(int argc, char **argv);
