/* Checkpoint files: what comes back, what is noticed, and what a fault at any system call leaves. */
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include <cmocka.h>

#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

#define WORLD 3
#define SMALL 150
#define assert_ok(call) assert_true((call) == KEEL_OK || (print_error("%s\n", err.text), false))
#define assert_says(words) assert_true(strstr(err.text, words) || (print_error("%s\n", err.text), false))

static struct keel_error err;
static char dir[64], path[PATH_MAX];

/* ---- System calls, through the linker's --wrap ---- */

static enum mishap { NOTHING, FAIL_ONCE, FAIL_FROM_THEN_ON, DIE } mishap;
static int calls_left;
static char calls[4096];

static bool goes_wrong(char letter)
{
    if (strlen(calls) + 1 < sizeof calls)
        calls[strlen(calls)] = letter;
    if (mishap == NOTHING || --calls_left > 0 || (calls_left < 0 && mishap == FAIL_ONCE))
        return false;
    if (mishap == DIE)
        raise(SIGKILL);
    errno = mishap == FAIL_ONCE ? EIO : ENOSPC;
    return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(letter, type, name, parameters, call)                                                           \
    type __real_##name parameters, __wrap_##name parameters;                                                 \
    type __wrap_##name parameters                                                                            \
    {                                                                                                        \
        return goes_wrong(letter) ? -1 : (call);                                                             \
    }

WRAP('o', int, open, (const char *name, int flags, mode_t mode), __real_open(name, flags, mode))
WRAP('m', int, mkdir, (const char *name, mode_t mode), __real_mkdir(name, mode))
WRAP('R', int, rename, (const char *from, const char *to), __real_rename(from, to))
WRAP('U', int, unlinkat, (int at, const char *name, int flags), __real_unlinkat(at, name, flags))
WRAP('d', int, rmdir, (const char *name), __real_rmdir(name))
/* Short, so that a fault also comes in the middle of a write. */
WRAP('W', ssize_t, write, (int fd, const void *data, size_t size), __real_write(fd, data, size / 2 + 1))
/* Not carried out: the power stays on, and thousands of them take long. */
WRAP('S', int, fsync, (int fd), fcntl(fd, F_GETFD) < 0 ? -1 : 0)
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- Slots ---- */

struct model {
    size_t size;
    bool has_pairs;
};

static char byte_of(const struct keel_table *table, size_t region, uint64_t offset, int owner)
{
    uint64_t words[] = {table->header.generation, region, offset / 8,
                        table->entries[region].scope ? 0 : owner};
    return (char)(XXH3_64bits(words, sizeof words) >> offset % 8 * 8);
}

/* Write this rank's pieces of all regions, or check them. */
static void visit_slot(int slot, const struct keel_table *table, int owner, bool writing)
{
    for (size_t i = 0; i < table->header.regions; i++) {
        const struct keel_snapshot_pool *pool = &table->pools[table->entries[i].scope];
        struct keel_byte_span piece = keel_overlap(table->entries[i].span, pool->slice);
        char *wanted = malloc(piece.size + 1), *found = malloc(piece.size + 1);
        size_t start = pool->start + piece.start - pool->slice.start;
        for (size_t at = 0; at < piece.size; at++)
            wanted[at] = byte_of(table, i, piece.start - table->entries[i].span.start + at, owner);
        if (writing)
            assert_ok(keel_memfd_write(slot, wanted, piece.size, start, &err));
        assert_ok(keel_memfd_read(slot, found, piece.size, start, &err));
        assert_int_equal(memcmp(wanted, found, piece.size), 0);
        free(wanted);
        free(found);
    }
}

static int make_slot(struct model model, uint64_t step, int rank, int world)
{
    struct keel_regions regions = {0};
    struct keel_table table;
    uint32_t pair;
    int slot;
    assert_ok(keel_regions_add(&regions, "weights", NULL, model.size, KEEL_REPLICATED, &err));
    assert_ok(keel_regions_add(&regions, "100%41 \xff", NULL, 5 + (size_t)rank, KEEL_OWN, &err));
    assert_ok(keel_regions_add(&regions, "empty", NULL, 0, KEEL_REPLICATED, &err));
    assert_ok(keel_regions_add(&regions, "__metadata__", NULL, 33, KEEL_REPLICATED, &err));
    if (model.has_pairs && rank != 1) {
        assert_ok(keel_regions_scope(&regions, (int[]){2, 0}, 2, rank, world, &pair, &err));
        assert_ok(keel_regions_add(&regions, "stage", NULL, 99, pair, &err));
    }
    assert_ok(keel_table_plan(&regions, rank, world, "", &table, &err));
    table.header.generation = step;
    assert_ok(keel_memfd_create("slot", &slot, &err));
    assert_ok(keel_table_write(&table, slot, &err));
    visit_slot(slot, &table, rank, true);
    keel_table_free(&table);
    keel_regions_clear(&regions);
    return slot;
}

static int save_of(struct model model, uint64_t step, int world, int keep)
{
    struct keel_save save = {dir, step, step, world};
    struct keel_shard shards[8];
    int rc = KEEL_OK;
    for (int rank = 0; rc == KEEL_OK && rank < world; rank++) {
        int slot = make_slot(model, step, rank, world);
        rc = keel_shard_write(&save, rank, slot, NULL, &shards[rank], &err);
        close(slot);
    }
    if (rc == KEEL_OK && (rc = keel_checkpoint_publish(&save, shards, "job", NULL, path, &err)) == KEEL_OK)
        keel_checkpoints_prune(dir, keep, NULL);
    else
        keel_checkpoint_discard(&save);
    return rc;
}

static int save(uint64_t step, int keep)
{
    return save_of((struct model){SMALL, true}, step, WORLD, keep);
}

static int load_rank(const struct keel_checkpoint *checkpoint, int rank, int world)
{
    struct keel_table table;
    size_t size;
    int slot, rc = keel_checkpoint_measure(checkpoint, rank, world, &size, &err);
    if (rc != KEEL_OK)
        return rc;
    assert_ok(keel_memfd_create("slot", &slot, &err));
    if ((rc = keel_checkpoint_load(checkpoint, rank, world, slot, NULL, &err)) == KEEL_OK) {
        assert_ok(keel_table_read(slot, &table, &err));
        assert_in_range(keel_snapshot_size(&table.header), 1, size);
        assert_int_equal(table.header.generation, checkpoint->step);
        assert_int_equal(table.header.borrowed, world != checkpoint->world);
        assert_string_equal(keel_table_origin(&table), checkpoint->path);
        assert_string_equal(keel_table_name(&table, 1), "100%41 \xff");
        visit_slot(slot, &table, rank % checkpoint->world, false);
        keel_table_free(&table);
    }
    close(slot);
    return rc;
}

/* Load the checkpoint at `path` for all ranks, and check every byte that comes back. */
static int load(int world)
{
    struct keel_checkpoint *checkpoint = NULL;
    int rc = keel_checkpoint_open(path, &checkpoint, &err);
    for (int rank = 0; rc == KEEL_OK && rank < world; rank++)
        rc = load_rank(checkpoint, rank, world);
    keel_checkpoint_close(checkpoint);
    return rc;
}

/* ---- The directory ---- */

static int remove_one(const char *name, const struct stat *file, int kind, struct FTW *where)
{
    (void)file, (void)kind, (void)where;
    return remove(name);
}

static int make_dir(void **state)
{
    (void)state;
    return mkdtemp(strcpy(dir, "/tmp/keel-checkpoint-XXXXXX")) ? 0 : -1;
}

static int remove_dir(void **state)
{
    (void)state;
    return nftw(dir, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static const char *below(const char *parent, const char *name)
{
    static char joined[PATH_MAX];
    assert_ok(keel_path(joined, &err, "%s/%s", parent, name));
    return joined;
}

/* All that is in the directory, hidden or not. */
static const char *listing(void)
{
    static char names[512];
    glob_t found;
    names[0] = '\0';
    assert_int_equal(glob(below(dir, "*"), GLOB_PERIOD, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        if (found.gl_pathv[i][strlen(found.gl_pathv[i]) - 1] != '.')
            sprintf(names + strlen(names), "%s ", found.gl_pathv[i] + strlen(dir) + 1);
    globfree(&found);
    return names;
}

static void put_file(const char *name, const char *text)
{
    FILE *file = fopen(name, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

/* ---- Tests ---- */

static void replicated_state_loads_at_any_world_size(void **state)
{
    (void)state;
    for (int saved = 1; saved <= 5; saved += 2) {
        for (size_t size = 1; size < 3 * KEEL_CHUNK; size = size * 90 + 7) {
            assert_ok(save_of((struct model){size, false}, 7, saved, 1));
            for (int world = 1; world <= 7; world += 1 + (size > KEEL_CHUNK))
                assert_ok(load(world));
        }
    }
}

static void state_of_some_ranks_needs_its_world_size(void **state)
{
    (void)state;
    assert_ok(save(7, 1));
    assert_ok(load(WORLD));
    assert_int_equal(load(WORLD + 1), KEEL_EMISMATCH);
    assert_says("needs its world size of 3, and this job has 4 ranks: \"stage\"");
}

static void all_is_synced_before_the_rename_and_that_before_pruning(void **state)
{
    char order[64] = "", *end = order;
    (void)state;
    assert_ok(save(1, 1));
    memset(calls, 0, sizeof calls);
    assert_ok(save(2, 1));
    for (const char *call = calls; *call; call++)
        if (*call == 'S' || (*call < 'a' && (end == order || *call != end[-1])))
            *end++ = *call;
    /* The new draft; three shards; the manifest; the draft's entries. */
    assert_string_equal(order, "S"
                               "WSRWSRWSR"
                               "WSR"
                               "S"
                               "RS"
                               "U");
}

/* The exit status is 0 after a save, 1 after a failure that names a file, 2 if no call went wrong. */
static int save_with(enum mishap kind, int call)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        mishap = kind;
        calls_left = call;
        int rc = save(2, 1);
        _exit(calls_left > 0 ? 2 : rc == KEEL_OK ? 0 : strstr(err.text, dir) ? 1 : 3);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static uint64_t load_newest(void)
{
    struct keel_listed *list;
    size_t count;
    assert_ok(keel_checkpoints_list(dir, &list, &count, &err));
    assert_in_range(count, 1, 2);
    snprintf(path, sizeof path, "%s/%s", dir, list[0].name);
    assert_ok(load(WORLD));
    uint64_t step = list[0].step;
    free(list);
    return step;
}

static void a_fault_at_any_call_leaves_a_whole_checkpoint(void **state)
{
    for (enum mishap kind = FAIL_ONCE; kind <= DIE; kind++) {
        int call = 0, status, outcomes[3] = {0};
        do {
            assert_int_equal(remove_dir(state), 0);
            assert_ok(save(1, 1));
            status = save_with(kind, ++call);
            assert_true(status == 2 || (kind == DIE ? status == -SIGKILL : status == 0 || status == 1));
            uint64_t step = load_newest();
            outcomes[step]++;
            assert_true(step == 2 || (status != 0 && status != 2));
            /* The next save clears up what this one has left. */
            assert_ok(save(3, 1));
            assert_string_equal(listing(), step == 1 ? "000002-step-3 " : "000003-step-3 ");
        } while (status != 2);
        assert_true(outcomes[1] > 50 && outcomes[2] > 5);
    }
}

static void every_flipped_bit_and_every_cut_is_caught(void **state)
{
    static const char *const names[] = {KEEL_MANIFEST, "rank-00002.safetensors"};
    char bytes[2048];
    (void)state;
    assert_ok(save(7, 1));
    for (size_t i = 0; i < KEEL_COUNT_OF(names); i++) {
        int fd = open(below(path, names[i]), O_RDWR);
        ssize_t size = read(fd, bytes, sizeof bytes);
        assert_in_range(size, 300, sizeof bytes - 1);
        for (off_t at = 0; at < size; at++) {
            for (int bit = 0; bit < 8; bit++) {
                assert_int_equal(pwrite(fd, &(char){(char)(bytes[at] ^ 1 << bit)}, 1, at), 1);
                struct keel_checkpoint *checkpoint = NULL;
                int rc = keel_checkpoint_open(path, &checkpoint, &err);
                assert_int_equal(rc == KEEL_OK ? load_rank(checkpoint, 2, WORLD) : rc, KEEL_EINVAL);
                assert_says(names[i]);
                keel_checkpoint_close(checkpoint);
            }
            assert_int_equal(ftruncate(fd, at), 0);
            assert_int_equal(load(WORLD), KEEL_EINVAL);
            assert_says(names[i]);
            assert_int_equal(pwrite(fd, bytes, (size_t)size, 0), size);
        }
        close(fd);
        assert_ok(load(WORLD));
    }
}

/* Put another value in the place of one of the text's numbers: each in turn, as `turn` counts up. */
static bool distort(char *text, size_t *turn)
{
    static const char *const values[] = {"0",  "1",   "2", "3", "-1", "4294967297", "9223372036854775807",
                                         "[]", "null"};
    char rest[256];
    for (char *at = text; *(at += strcspn(at, "0123456789")); at += strspn(at, "0123456789")) {
        if (*turn < KEEL_COUNT_OF(values)) {
            snprintf(rest, sizeof rest, "%s", at + strspn(at, "0123456789"));
            sprintf(at, "%s%s", values[*turn], rest);
            return true;
        }
        *turn -= KEEL_COUNT_OF(values);
    }
    return false;
}

static struct keel_shard forge_shard(int rank, const char *description, const char *catalogue)
{
    char name[PATH_MAX], data[200 + 64 + 64] = "";
    struct keel_output *output;
    struct keel_shard shard;
    snprintf(data, sizeof data, "%-200s", catalogue);
    json_t *header = json_pack("{s{ss so}}", "__metadata__", "keel", description, "keel_xxh3",
                               keel_checksum_json(XXH3_64bits(description, strlen(description))));
    assert_ok(keel_path(name, &err, "%s/" KEEL_SHARD_NAME, dir, rank));
    assert_ok(keel_header_write(header, name, 0, NULL, &output, &err));
    assert_ok(keel_output_close(output, keel_output_put(output, data, sizeof data, &err), &shard, &err));
    json_decref(header);
    return shard;
}

static int read_forgery(size_t turn, bool *distorted)
{
    struct keel_shard shards[2];
    struct keel_checkpoint *checkpoint;
    *distorted = false;
    for (int rank = 0; rank < 2; rank++) {
        char description[256], catalogue[200];
        sprintf(catalogue, "[[\"w\",1,\"F32\",[4,8],[1,4]],[\"s\",2,\"U8\",[8,8],[8,1],[0,[8,16],[0,%d]]]]",
                8 * rank);
        sprintf(
            description,
            "{\"version\":1,\"step\":7,\"rank\":%d,\"world_size\":2,\"borrowed\":false,\"holders\":[[%d]],"
            "\"regions\":[[\"keel.torch catalogue\",200,0],[\"w\",128,1],[\"s\",64,2]]}",
            rank, rank);
        *distorted = *distorted || distort(description, &turn) || distort(catalogue, &turn);
        shards[rank] = forge_shard(rank, description, catalogue);
    }
    assert_ok(keel_manifest_write(dir, &(struct keel_save){.step = 7, .world = 2}, shards, "job", &err));
    assert_ok(keel_checkpoint_open(dir, &checkpoint, &err));
    int slot;
    assert_ok(keel_memfd_create("slot", &slot, &err));
    int loaded = keel_checkpoint_load(checkpoint, 1, 2, slot, NULL, &err);
    int exported = keel_checkpoint_export(checkpoint, below(dir, "export"), &err);
    assert_true(loaded == KEEL_OK || (loaded == KEEL_EINVAL && exported == KEEL_EINVAL));
    close(slot);
    keel_checkpoint_close(checkpoint);
    return exported;
}

static void nonsense_with_the_right_checksums_is_refused(void **state)
{
    bool distorted = true;
    size_t refused = 0, turn = 0;
    (void)state;
    for (; distorted; turn++) {
        int rc = read_forgery(turn, &distorted);
        assert_true(rc == KEEL_OK || (distorted && rc == KEEL_EINVAL && strstr(err.text, " is damaged: ")));
        refused += rc != KEEL_OK;
    }
    assert_in_range(refused, turn * 3 / 4, turn);
}

static void a_smaller_job_also_checks_shards_that_it_does_not_need(void **state)
{
    (void)state;
    assert_ok(save_of((struct model){1, false}, 7, 5, 1));
    int fd = open(below(path, "rank-00004.safetensors"), O_RDWR);
    assert_int_equal(pwrite(fd, "damage", 6, lseek(fd, -6, SEEK_END)), 6);
    close(fd);
    assert_int_equal(load(2), KEEL_EINVAL);
    assert_says("rank-00004.safetensors is damaged");
}

static void pruning_counts_whole_ones_and_spares_what_is_not_its_own(void **state)
{
    (void)state;
    assert_ok(save(50, 9));
    put_file(below(path, KEEL_MANIFEST), "{\"format\": \"keel-checkpoint\", \"version\": 2}");
    assert_int_equal(load(WORLD), KEEL_EINVAL);
    assert_says("has version 2, and this Keel reads version 1");
    assert_ok(save(40, 9));
    put_file(below(path, "notes.txt"), "mine");
    assert_int_equal(mkdir(below(dir, "000001-step-9.bak"), 0700), 0);
    assert_ok(save(35, 9));
    assert_ok(save(30, 9));
    assert_ok(save(20, 9));
    assert_int_equal(unlink(below(path, "rank-00001.safetensors")), 0);
    assert_int_equal(load(WORLD), KEEL_EINVAL);
    assert_says("rank-00001.safetensors is missing");
    assert_ok(save(10, 2));
    assert_string_equal(listing(), "000001-step-50 000001-step-9.bak 000002-step-40 000004-step-30 "
                                   "000005-step-20 000006-step-10 ");
    assert_int_equal(access(below(dir, "000002-step-40/notes.txt"), F_OK), 0);
    assert_false(keel_is_checkpoint(below(dir, "000002-step-40")));
}

static void a_save_says_why_it_cannot_be_made(void **state)
{
    struct keel_save wanted = {dir, 1, 7, 2};
    struct keel_progress progress = {0};
    struct keel_shard shards[2];
    struct rlimit limit;
    int slot = make_slot((struct model){SMALL, false}, 7, 0, 2);
    (void)state;
    assert_ok(keel_shard_write(&wanted, 0, slot, &progress, &shards[0], &err));
    assert_int_equal(progress.bytes, shards[0].size);
    shards[1] = shards[0];
    assert_int_equal(keel_checkpoint_publish(&wanted, shards, "job", NULL, path, &err), KEEL_ESYS);
    assert_says("rank-00001.safetensors is missing; all nodes must share");
    progress.cancelled = true;
    assert_int_equal(keel_shard_write(&wanted, 0, slot, &progress, shards, &err), KEEL_EENDED);
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, limit.rlim_max});
    int rc = keel_shard_write(&wanted, 0, slot, NULL, shards, &err);
    setrlimit(RLIMIT_FSIZE, &limit);
    assert_int_equal(rc, KEEL_ESYS);
    assert_says("ulimit -f");
    wanted.step = 8;
    assert_int_equal(keel_shard_write(&wanted, 0, slot, NULL, shards, &err), KEEL_ESYS);
    assert_says("snapshot for step 8 is gone");
    keel_checkpoint_discard(&wanted);
    assert_string_equal(listing(), "");
    close(slot);
}

/* As when nodes that save alone have the same rank's snapshot, or all publish. */
static void a_draft_may_be_published_while_its_files_are_written_again(void **state)
{
    struct keel_save wanted = {dir, 1, 7, 1};
    struct keel_shard shard;
    struct keel_output *failing, *late;
    char draft[PATH_MAX];
    glob_t found;
    int slot = make_slot((struct model){SMALL, false}, 7, 0, 1);
    (void)state;
    assert_ok(keel_shard_write(&wanted, 0, slot, NULL, &shard, &err));
    assert_ok(keel_draft_path(&wanted, draft, &err));
    assert_ok(keel_output_open(below(draft, "rank-00000.safetensors"), 0, NULL, &failing, &err));
    keel_output_close(failing, KEEL_ESYS, NULL, NULL);
    assert_ok(keel_output_open(below(draft, "rank-00000.safetensors"), 0, NULL, &late, &err));
    assert_ok(keel_checkpoint_publish(&wanted, &shard, "job", NULL, path, &err));
    assert_int_equal(keel_output_close(late, KEEL_OK, NULL, NULL), KEEL_ESYS);
    assert_ok(load(1));
    assert_int_equal(glob(below(path, "*"), 0, NULL, &found), 0);
    assert_int_equal(found.gl_pathc, 2);
    globfree(&found);
    close(slot);
}

/* It has hung, and the next save has begun. */
static void a_cancelled_publisher_neither_publishes_nor_prunes(void **state)
{
    struct keel_save wanted = {dir, 1, 7, 1};
    struct keel_progress progress = {.cancelled = true};
    struct keel_shard shard;
    int slot = make_slot((struct model){SMALL, false}, 7, 0, 1);
    (void)state;
    assert_ok(keel_shard_write(&wanted, 0, slot, NULL, &shard, &err));
    assert_int_equal(keel_checkpoint_publish(&wanted, &shard, "job", &progress, path, &err), KEEL_EENDED);
    keel_checkpoints_prune(dir, 1, &progress);
    assert_string_equal(listing(), ".draft-0000000000000001 ");
    close(slot);
}

static void the_lock_lasts_while_any_agent_of_the_job_has_it(void **state)
{
    int first, second, other;
    (void)state;
    snprintf(path, sizeof path, "%s/new/folder", dir);
    assert_ok(keel_checkpoints_lock(path, "job-a", &first, &err));
    assert_ok(keel_checkpoints_lock(path, "job-a", &second, &err));
    close(first);
    assert_int_equal(keel_checkpoints_lock(path, "job-b", &other, &err), KEEL_EMISMATCH);
    assert_says("in use by another job, job-a");
    close(second);
    assert_ok(keel_checkpoints_lock(path, "job-b", &other, &err));
    assert_int_equal(keel_checkpoints_lock(path, "job-a", &first, &err), KEEL_EMISMATCH);
    close(other);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_dir, remove_dir)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(replicated_state_loads_at_any_world_size),
        TEST(state_of_some_ranks_needs_its_world_size),
        TEST(all_is_synced_before_the_rename_and_that_before_pruning),
        TEST(a_fault_at_any_call_leaves_a_whole_checkpoint),
        TEST(every_flipped_bit_and_every_cut_is_caught),
        TEST(nonsense_with_the_right_checksums_is_refused),
        TEST(a_smaller_job_also_checks_shards_that_it_does_not_need),
        TEST(pruning_counts_whole_ones_and_spares_what_is_not_its_own),
        TEST(a_save_says_why_it_cannot_be_made),
        TEST(a_draft_may_be_published_while_its_files_are_written_again),
        TEST(a_cancelled_publisher_neither_publishes_nor_prunes),
        TEST(the_lock_lasts_while_any_agent_of_the_job_has_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
