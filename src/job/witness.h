/* A thread of the rank that sleeps until the agent asks for the stacks of the thread that joined. */
#pragma once

#include "board/board.h"
#include "wire/client.h"

struct keel_witness;

/* NULL if it cannot start; the rank then has no stacks to show. */
struct keel_witness *keel_witness_start(struct keel_page *page, struct keel_client *client);
void keel_witness_stop(struct keel_witness *witness);

/* `dump(signal)` writes the Python frames of all threads to the file `fd`, without the GIL. */
void keel_witness_use_python(struct keel_witness *witness, void (*dump)(int), int signal, int fd);
