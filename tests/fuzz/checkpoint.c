/* Manifests, the headers of shards, catalogues of tensors, and records of prologues: opened, loaded into jobs
 * of several sizes, and exported.
 *
 * The parts "manifest.json", "shard" and "prologue" are files as they are. To get past the checksums, give
 * instead "manifest", and for each rank a "description" that may be followed by the rank's own "data". Sizes
 * and checksums are then put right. */
#include <dirent.h>
#include <endian.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"
#include "checkpoint/sidecar.h"
#include "harness/fuzz.h"
#include "job/record.h"
#include "state/area.h"

enum { MOST_SHARDS = 4, LARGEST_SHARD = 16384 };

static char folder[PATH_MAX];
static const struct part *prologue;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __wrap_fsync(int fd);

int __wrap_fsync(int fd)
{
    (void)fd;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void remove_folder(void)
{
    rmdir(folder);
}

static void make_folder(void)
{
    const char *parent = getenv("TMPDIR");
    CHECK(keel_path(folder, NULL, "%s/keel-fuzz-XXXXXX", parent ? parent : "/tmp") == KEEL_OK);
    CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
}

static void empty_folder(void)
{
    DIR *dir = opendir(folder);
    CHECK(dir);
    for (const struct dirent *entry; (entry = readdir(dir));)
        CHECK(*entry->d_name == '.' || unlinkat(dirfd(dir), entry->d_name, 0) == 0);
    closedir(dir);
}

static void write_file(const char *name, const void *data, size_t size)
{
    char path[PATH_MAX];
    CHECK(keel_path(path, NULL, "%s/%s", folder, name) == KEEL_OK);
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    CHECK(fd >= 0 && write(fd, data, size) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0);
    close(fd);
}

static struct keel_shard write_shard(int rank, const void *data, size_t size)
{
    char name[32];
    snprintf(name, sizeof name, KEEL_SHARD_NAME, rank);
    write_file(name, data, size);
    return (struct keel_shard){size, XXH3_64bits(data, size)};
}

/* The product plans a shard's pools before it compares their size with the file's. */
static uint64_t size_wanted(const struct keel_checkpoint *checkpoint, int rank)
{
    struct keel_contents contents;
    keel_contents_read(checkpoint, rank, &contents, NULL);
    const struct keel_table *table = &contents.table;
    uint64_t size = table->pools ? keel_contents_offset(&contents, table->pools + table->header.pools) : 0;
    keel_contents_free(&contents);
    return size;
}

static struct keel_shard seal_shard(struct keel_checkpoint *checkpoint, int rank, const char *description,
                                    const struct part *data)
{
    static char bytes[LARGEST_SHARD];
    json_t *header = json_pack("{s{ss so}}", "__metadata__", "keel", description, "keel_xxh3",
                               keel_checksum_json(XXH3_64bits(description, strlen(description))));
    size_t length = json_dumpb(header, bytes + sizeof(uint64_t), sizeof bytes / 2, JSON_COMPACT);
    size_t start = sizeof(uint64_t) + KEEL_LESSER(length, sizeof bytes / 2);
    json_decref(header);
    memcpy(bytes, &(uint64_t){htole64(length)}, sizeof(uint64_t));
    checkpoint->shards[rank] = write_shard(rank, bytes, start);
    uint64_t size = size_wanted(checkpoint, rank);
    if (size <= start || size > sizeof bytes)
        return checkpoint->shards[rank];
    memset(bytes + start, ' ', size - start);
    if (data)
        memcpy(bytes + start, data->text, KEEL_LESSER(data->size, size - start));
    return write_shard(rank, bytes, size);
}

static void seal_manifest(json_t *manifest, const struct keel_shard *shards, int count)
{
    for (int rank = 0; rank < count; rank++) {
        json_t *item = json_array_get(json_object_get(manifest, "shards"), (size_t)rank);
        json_object_set_new(item, "size", json_integer((json_int_t)shards[rank].size));
        json_object_set_new(item, "xxh3", keel_checksum_json(shards[rank].checksum));
    }
    char *text = json_dumps(manifest, JSON_COMPACT | JSON_SORT_KEYS);
    CHECK(text);
    json_object_set_new(manifest, "xxh3", keel_checksum_json(XXH3_64bits(text, strlen(text))));
    free(text);
    CHECK((text = json_dumps(manifest, JSON_COMPACT)));
    write_file(KEEL_MANIFEST, text, strlen(text));
    free(text);
}

static void write_checkpoint(const struct input *input)
{
    const struct part *unsealed = part_named(input, "manifest"), *end = input->parts + input->count;
    json_t *manifest = unsealed ? json_loads(unsealed->text, 0, NULL) : NULL;
    struct keel_checkpoint *draft = calloc(1, sizeof *draft + MOST_SHARDS * sizeof *draft->shards);
    int count = 0;
    CHECK(draft);
    draft->path = folder;
    draft->step = (uint64_t)json_integer_value(json_object_get(manifest, "step"));
    draft->world = (int)json_array_size(json_object_get(manifest, "shards"));
    for (const struct part *part = input->parts; part < end && count < MOST_SHARDS; part++) {
        const struct part *data = part + 1 < end && strcmp(part[1].name, "data") == 0 ? part + 1 : NULL;
        bool described = strcmp(part->name, "description") == 0 && count < draft->world;
        if (strcmp(part->name, KEEL_MANIFEST) == 0)
            write_file(KEEL_MANIFEST, part->text, part->size);
        if (!described && strcmp(part->name, "shard") != 0)
            continue;
        draft->shards[count] = described ? seal_shard(draft, count, part->text, data)
                                         : write_shard(count, part->text, part->size);
        count++;
    }
    if (manifest)
        seal_manifest(manifest, draft->shards, count);
    json_decref(manifest);
    free(draft);
}

/* Damage is never taken for a failure of the system, which would not be answered with an older checkpoint. */
static bool passes(int rc)
{
    CHECK(rc == KEEL_OK || rc == KEEL_EINVAL || rc == KEEL_EMISMATCH);
    return rc == KEEL_OK;
}

static bool load(const struct keel_checkpoint *checkpoint, int rank, int world)
{
    size_t size;
    struct keel_table table;
    if (!passes(keel_checkpoint_measure(checkpoint, rank, world, &size, NULL)))
        return false;
    struct memory_file slot = memory_file_of("", 0);
    bool loaded = passes(keel_checkpoint_load(checkpoint, rank, world, slot.fd, NULL, NULL));
    CHECK(lseek(slot.fd, 0, SEEK_END) <= (off_t)size);
    if (loaded) {
        CHECK(keel_table_read(slot.fd, &table, NULL) == KEEL_OK);
        CHECK(table.header.generation == checkpoint->step);
        keel_table_free(&table);
    }
    close(slot.fd);
    return loaded;
}

/* As the safetensors package wants it: the tensors fill the file, with no gap. */
static void check_export(const char *path)
{
    uint64_t size, length, filled = 0;
    int fd;
    CHECK(keel_open_part(path, &fd, &size, NULL) == KEEL_OK);
    CHECK(keel_read_part(fd, path, &length, sizeof length, 0, NULL) == KEEL_OK);
    char *text = malloc(length = le64toh(length));
    CHECK(text && keel_read_part(fd, path, text, length, sizeof length, NULL) == KEEL_OK);
    json_t *header = json_loadb(text, length, JSON_REJECT_DUPLICATES, NULL);
    CHECK(json_object_del(header, "__metadata__") == 0);
    for (void *it = json_object_iter(header); it; it = json_object_iter_next(header, it)) {
        json_int_t from, to;
        CHECK(json_unpack(json_object_iter_value(it), "{s[II]}", "data_offsets", &from, &to) == 0);
        CHECK((uint64_t)from == filled && to >= from);
        filled = (uint64_t)to;
    }
    CHECK(sizeof length + length + filled == size);
    json_decref(header);
    free(text);
    close(fd);
}

static bool use(const struct keel_checkpoint *checkpoint)
{
    char path[PATH_MAX];
    bool loads = true;
    for (int rank = 0; rank < checkpoint->world && loads; rank++)
        loads = load(checkpoint, rank, checkpoint->world);
    if (loads) {
        load(checkpoint, 0, 1);
        load(checkpoint, checkpoint->world, checkpoint->world + 2);
    }
    CHECK(keel_path(path, NULL, "%s/export", folder) == KEEL_OK);
    bool exports = passes(keel_checkpoint_export(checkpoint, path, NULL));
    if (exports)
        check_export(path);
    return loads && exports;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(keel_area_open) __wrap_keel_area_open;

int __wrap_keel_area_open(struct keel_client *client, int rank, enum keel_area which, int *fd_out,
                          struct keel_error *err)
{
    (void)client, (void)rank, (void)which, (void)err;
    *fd_out = memory_file_of(prologue->text, prologue->size).fd;
    return KEEL_OK;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* As a file beside a shard, and as what such a file holds. */
static bool read_prologue(void)
{
    struct keel_record *record = NULL;
    struct keel_record_verdict verdict;
    void *data;
    size_t size;
    write_file("rank-00000.prologue", prologue->text, prologue->size);
    passes(keel_sidecar_read(folder, 0, (struct keel_sidecar){"prologue", 1}, &data, &size, NULL));
    free(data);
    bool opens = keel_record_open(NULL, 0, KEEL_PROLOGUE_CONFIRM, 0, &record, NULL) == KEEL_OK;
    if (opens)
        passes(keel_record_seal(record, &verdict, &(struct keel_error){0}));
    keel_record_close(record);
    return opens;
}

bool fuzz(struct input *input)
{
    struct keel_checkpoint *checkpoint = NULL;
    if (!*folder)
        make_folder();
    write_checkpoint(input);
    bool taken = passes(keel_checkpoint_open(folder, &checkpoint, NULL)) && use(checkpoint);
    keel_checkpoint_close(checkpoint);
    if ((prologue = part_named(input, "prologue")))
        taken = read_prologue();
    empty_folder();
    return taken;
}
