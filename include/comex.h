/* ComEx, the one-sided interface under Global Arrays, served by Keel. Link with -lcomex (docs/migrating.md).
 *
 * Results: a function gives COMEX_SUCCESS, or prints the cause on standard error and gives COMEX_FAILURE.
 * Ranks: `proc` is a rank of `group`. An address at proc is its entry from comex_malloc, plus an offset.
 * Threads: one thread at a time may call these functions. */
#ifndef KEEL_COMEX_H
#define KEEL_COMEX_H

/* ComEx programs expect both headers from this one. Define COMEX_NO_MPI to keep mpi.h out. */
#include <stdlib.h>
#if !defined(COMEX_NO_MPI) && defined(__has_include)
#if __has_include(<mpi.h>)
#include <mpi.h>
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define COMEX_SUCCESS 0
#define COMEX_FAILURE 1

/* ---- Beginning and ending: all ranks call these together, and may begin again after the end ---- */

/* Join the job, as keel_join does. All its ranks make up COMEX_GROUP_WORLD. */
int comex_init(void);

/* Also calls MPI_Init, if the program is linked with MPI and has not called it. */
int comex_init_args(int *argc, char ***argv);

/* 1 between comex_init and comex_finalize, and otherwise 0. */
int comex_initialized(void);

/* Completes all operations, and frees the groups, allocations and mutexes that are left. */
int comex_finalize(void);

/* One rank's call prints msg and ends the job. The process exits with `code`, or 1 where that would be 0. */
void comex_error(const char *msg, int code);

/* ---- Groups ---- */

typedef int comex_group_t;

#define COMEX_GROUP_WORLD 0
#define COMEX_GROUP_NULL (-1)

/* The n ranks of `group` in pid_list call this together, and get their new ranks in the list's order. Others
 * may call it too: where a rank is not in a group, its number there is MPI_UNDEFINED (-32766). */
int comex_group_create(int n, int *pid_list, comex_group_t group, comex_group_t *new_group);

/* Free a group made by comex_group_create. */
int comex_group_free(comex_group_t group);

/* The caller's rank in the group. */
int comex_group_rank(comex_group_t group, int *rank);

/* How many ranks the group has. */
int comex_group_size(comex_group_t group, int *size);

/* ranks_to[i] becomes the number in group_to of rank ranks_from[i] of group_from, for each i below n. */
int comex_group_translate_ranks(int n, comex_group_t group_from, int *ranks_from, comex_group_t group_to,
                                int *ranks_to);

/* The same for one rank, into COMEX_GROUP_WORLD. */
int comex_group_translate_world(comex_group_t group, int group_rank, int *world_rank);

#ifdef MPI_VERSION
/* As comex_init, with the ranks of comm as COMEX_GROUP_WORLD. */
int comex_init_comm(MPI_Comm comm);

/* A communicator of the group's ranks. It belongs to the group. */
int comex_group_comm(comex_group_t group, MPI_Comm *comm);
#endif

/* ---- Memory ---- */

/* All members call this together. ptr_arr[r] becomes the address, at rank r, of the zeroed bytes that it has
 * asked for, or NULL if it has asked for none. If one lacks the memory, all fail. */
int comex_malloc(void **ptr_arr, size_t bytes, comex_group_t group);

/* All members call this together, each with its own entry of ptr_arr. */
int comex_free(void *ptr, comex_group_t group);

/* The same as those two: every device is main memory. */
int comex_malloc_mem_dev(void **ptr_arr, size_t bytes, comex_group_t group, const char *device);
int comex_free_dev(void *ptr, comex_group_t group);

/* Get a buffer of the caller's, or NULL, and free it. Any other memory will do as well. */
void *comex_malloc_local(size_t bytes);
int comex_free_local(void *ptr);

/* ---- Transfers ----
 *
 * Strided (s): count[0] bytes, repeated count[i + 1] times at strides of src_stride[i] and dst_stride[i]
 *   bytes, for each i below stride_levels. Vector (v): the pieces of darr[0..len).
 * Accumulates do dst += *scale * src in the type that `op` names, atomically for each number.
 * A blocking call follows the caller's earlier operations on proc, and is complete there when it returns.
 *   A non-blocking one (nb) sets *nb_handle unless that is NULL, and uses the caller's buffer until a wait, a
 *   fence or a barrier has completed it. Only a contiguous put of up to 64 bytes is copied at once. */

#define COMEX_MAX_STRIDE_LEVEL 8

#define COMEX_ACC_OFF 36
#define COMEX_ACC_INT (COMEX_ACC_OFF + 1)
#define COMEX_ACC_DBL (COMEX_ACC_OFF + 2)
#define COMEX_ACC_FLT (COMEX_ACC_OFF + 3)
#define COMEX_ACC_CPL (COMEX_ACC_OFF + 4) /* two floats */
#define COMEX_ACC_DCP (COMEX_ACC_OFF + 5) /* two doubles */
#define COMEX_ACC_LNG (COMEX_ACC_OFF + 6)

/* `count` pieces of `bytes` bytes, from src[i] to dst[i]. */
typedef struct {
    void **src;
    void **dst;
    int count;
    int bytes;
} comex_giov_t;

typedef int comex_request_t;

/* Copy from the caller's src to proc's dst. */
int comex_put(void *src, void *dst, int bytes, int proc, comex_group_t group);
int comex_puts(void *src, int *src_stride, void *dst, int *dst_stride, int *count, int stride_levels,
               int proc, comex_group_t group);
int comex_putv(comex_giov_t *darr, int len, int proc, comex_group_t group);
int comex_nbput(void *src, void *dst, int bytes, int proc, comex_group_t group, comex_request_t *nb_handle);
int comex_nbputs(void *src, int *src_stride, void *dst, int *dst_stride, int *count, int stride_levels,
                 int proc, comex_group_t group, comex_request_t *nb_handle);
int comex_nbputv(comex_giov_t *darr, int len, int proc, comex_group_t group, comex_request_t *nb_handle);

/* Copy from proc's src to the caller's dst. */
int comex_get(void *src, void *dst, int bytes, int proc, comex_group_t group);
int comex_gets(void *src, int *src_stride, void *dst, int *dst_stride, int *count, int stride_levels,
               int proc, comex_group_t group);
int comex_getv(comex_giov_t *darr, int len, int proc, comex_group_t group);
int comex_nbget(void *src, void *dst, int bytes, int proc, comex_group_t group, comex_request_t *nb_handle);
int comex_nbgets(void *src, int *src_stride, void *dst, int *dst_stride, int *count, int stride_levels,
                 int proc, comex_group_t group, comex_request_t *nb_handle);
int comex_nbgetv(comex_giov_t *darr, int len, int proc, comex_group_t group, comex_request_t *nb_handle);

/* Add the caller's src, scaled, to proc's dst. */
int comex_acc(int op, void *scale, void *src, void *dst, int bytes, int proc, comex_group_t group);
int comex_accs(int op, void *scale, void *src, int *src_stride, void *dst, int *dst_stride, int *count,
               int stride_levels, int proc, comex_group_t group);
int comex_accv(int op, void *scale, comex_giov_t *darr, int len, int proc, comex_group_t group);
int comex_nbacc(int op, void *scale, void *src, void *dst, int bytes, int proc, comex_group_t group,
                comex_request_t *nb_handle);
int comex_nbaccs(int op, void *scale, void *src, int *src_stride, void *dst, int *dst_stride, int *count,
                 int stride_levels, int proc, comex_group_t group, comex_request_t *nb_handle);
int comex_nbaccv(int op, void *scale, comex_giov_t *darr, int len, int proc, comex_group_t group,
                 comex_request_t *nb_handle);

/* ---- Completion, which is always at the target too ---- */

/* Complete one operation. A handle holds no resource: it may be waited for twice or never, and used again at
 * once. */
int comex_wait(comex_request_t *nb_handle);

/* Sets *status to 0 if the operation is complete, and to 1 if it is not. */
int comex_test(comex_request_t *nb_handle, int *status);

/* Complete the caller's operations on one rank, or on all. */
int comex_wait_proc(int proc, comex_group_t group);
int comex_fence_proc(int proc, comex_group_t group);
int comex_wait_all(comex_group_t group);
int comex_fence_all(comex_group_t group);

/* Completes the caller's operations, and waits until all members have done so. */
int comex_barrier(comex_group_t group);

/* ---- Atomics ---- */

#define COMEX_SWAP 10
#define COMEX_SWAP_LONG 11
#define COMEX_FETCH_AND_ADD 12
#define COMEX_FETCH_AND_ADD_LONG 13

/* On an int or a long. A swap stores *ploc at prem, and a fetch-and-add adds `extra` there. Both set *ploc to
 * what was there before. */
int comex_rmw(int op, void *ploc, void *prem, int extra, int proc, comex_group_t group);

/* All ranks call these two together. Each becomes the home of its own `num` mutexes, which may be 0. */
int comex_create_mutexes(int num);
int comex_destroy_mutexes(void);

/* Take and give up a mutex of rank proc of COMEX_GROUP_WORLD. Unlocking completes the caller's operations
 * first. */
int comex_lock(int mutex, int proc);
int comex_unlock(int mutex, int proc);

#ifdef __cplusplus
}
#endif
#endif
