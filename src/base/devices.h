/* How many processors this process may use. */
#pragma once

int keel_usable_cpus(void);

/* NVIDIA GPUs, counted without loading CUDA, which takes seconds and does not survive a fork. */
int keel_visible_gpus(void);

/* How many GPUs a value of CUDA_VISIBLE_DEVICES names: as in CUDA, the list ends at its first bad entry.
 * With `installed` 0 the driver has shown nothing, and every index is believed. */
int keel_gpus_listed(const char *list, int installed);
