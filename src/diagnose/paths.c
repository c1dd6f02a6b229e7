/* What a file's path suggests: its host, its rank, its attempt. Lines, where they speak, overrule it. */
#include <stdlib.h>
#include <strings.h>

#include "base/util.h"
#include "diagnose/case.h"

/* Folders that stand inside one host's logs: the host's own folder is above them. */
static const char *const layout_folders[] = {
    "process_log", "device_log", "dl_log",    "environment_check", "amct_log", "mindie",
    "plog",        "slog",       "hisi_logs", "host_log",          "crash",
};
static const char *const host_words[] = {"worker", "node", "host", "server", "master"};
static const char *const worker_words[] = {"worker", "proc", "process", "task"};
static const char *const other_words[] = {
    "rank",  "attempt", "device", "dev-os", "run",  "job",   "step",         "epoch",     "slurm", "log",
    "test",  "pytest",  "case",   "tmp",    "try",  "check", "global",       "version",   "task",  "plog",
    "local", "none",    "part",   "file",   "proc", "npu_",  "host_metrics", "workerlog", "exp",
};
/* Words of a file's name that say what it holds, not whose it is. */
static const char *const content_words[] = {
    "dmesg", "syslog", "messages", "kern",    "kernel",   "log",  "train", "stdout", "stderr", "out",
    "err",   "txt",    "journal",  "console", "torchrun", "nccl", "keel",  "logs",   "jsonl",  "output",
};
static const char *const wrappers[] = {".gz", ".xz", ".zst", ".bz2", ".lz4", ".tgz", ".tar", ".zip", ".keel"};

static bool among(struct keel_span word, const char *const *words, size_t count, bool whole)
{
    for (size_t i = 0; i < count; i++) {
        size_t length = strlen(words[i]);
        if ((whole ? length == word.length : length <= word.length) &&
            strncasecmp(word.at, words[i], length) == 0)
            return true;
    }
    return false;
}

#define IS_ONE_OF(word, words) among(word, words, KEEL_COUNT_OF(words), true)
#define STARTS_AS_ONE_OF(word, words) among(word, words, KEEL_COUNT_OF(words), false)

static struct keel_span unwrapped(struct keel_span name)
{
    const char *dot;
    while ((dot = memrchr(name.at, '.', name.length)) &&
           IS_ONE_OF(((struct keel_span){dot, name.length - (size_t)(dot - name.at)}), wrappers))
        name.length = (size_t)(dot - name.at);
    return name;
}

static struct keel_span part_at(const char *at, const char *end)
{
    const char *slash = memchr(at, '/', (size_t)(end - at));
    return (struct keel_span){at, (size_t)((slash ? slash : end) - at)};
}

static bool looks_like_host(struct keel_span name)
{
    size_t dots = 0, colons = 0;
    for (size_t i = 0; i < name.length; i++) {
        dots += name.at[i] == '.';
        colons += name.at[i] == ':';
    }
    if (name.length == 0 || !keel_is_digit(name.at[name.length - 1]))
        return false;
    return keel_is_letter(*name.at) ? !STARTS_AS_ONE_OF(name, other_words) : dots == 3 || colons > 2;
}

/* The end of the folders above the first that belongs to a host's inner layout. */
static const char *outer_end(const char *path, bool *laid_out)
{
    const char *file = strrchr(path, '/'), *end = file ? file + 1 : path;
    *laid_out = true;
    for (const char *at = path; at < end; at += part_at(at, end).length + 1)
        if (IS_ONE_OF(part_at(at, end), layout_folders) ||
            (at > path + 1 && keel_read_text(at, end, "var/log/")))
            return at;
    *laid_out = false;
    return end;
}

static size_t shared_length(const struct keel_sources *sources)
{
    bool laid_out;
    const char *first = sources->at[0].name;
    size_t length = (size_t)(outer_end(first, &laid_out) - first);
    KEEL_EACH (source, *sources) {
        size_t same = 0,
               most = KEEL_LESSER(length, (size_t)(outer_end(source->name, &laid_out) - source->name));
        while (same < most && source->name[same] == first[same])
            same++;
        length = same;
    }
    while (length > 0 && first[length - 1] != '/')
        length--;
    return length;
}

static struct keel_span host_folder(const char *path, size_t shared)
{
    bool laid_out;
    const char *own = path + shared, *end = outer_end(path, &laid_out), *at;
    struct keel_span host = {0}, above = {0}, part;
    for (at = path; at < own; at += part_at(at, end).length + 1)
        above = unwrapped(part_at(at, end));
    for (; at < end; at += part_at(at, end).length + 1)
        if (looks_like_host(part = unwrapped(part_at(at, end))))
            host = part;
    if (host.length)
        return host;
    if (looks_like_host(above) && (laid_out || STARTS_AS_ONE_OF(above, host_words)))
        return above;
    return laid_out && own < end ? unwrapped((struct keel_span){own, (size_t)(end - 1 - own)}) : host;
}

/* Keel's own files lie in JOB/HOST/node-N/: there the host is the folder above the one that looks it. */
static struct keel_span host_above_node(const char *path, struct keel_span node)
{
    const char *end = path + strlen(path);
    int32_t number;
    const char *file = keel_read_number(keel_read_text(node.at, end, "node-"), end, &number);
    const char *rank = keel_read_number(keel_read_text(file, end, "/rank-"), end, &number);
    bool keels = keel_read_text(file, end, "/events.jsonl") || keel_read_text(file, end, "/records-") ||
                 keel_read_number(keel_read_text(rank, end, "."), end, &number);
    if (!keels || node.at < path + 2)
        return node;
    const char *slash = memrchr(path, '/', (size_t)(node.at - 1 - path)), *start = slash ? slash + 1 : path;
    return (struct keel_span){start, (size_t)(node.at - 1 - start)};
}

/* Slurm's "%x-%j.out" and PBS's "NAME.oID". A host's number is shorter, or padded with zeros. */
static bool ends_in_job_id(struct keel_span name)
{
    const char *end = name.at + name.length, *id = end;
    while (id > name.at && keel_is_digit(id[-1]))
        id--;
    bool set_off = id > name.at + 1 && (id[-1] == '-' || id[-1] == '.' || id[-2] == '.');
    return set_off && end - id >= 5 && *id != '0';
}

/* "dmesg-gn-31.txt" is about gn-31. */
static struct keel_span host_in_file_name(struct keel_span file)
{
    struct keel_span host = {0};
    for (const char *at = file.at, *end = at + file.length; at < end;) {
        struct keel_span word = {at, KEEL_LESSER(strcspn(at, "._-"), (size_t)(end - at))};
        at += word.length + 1;
        if (!IS_ONE_OF(word, content_words)) {
            host.at = host.at ? host.at : word.at;
            host.length = (size_t)(word.at + word.length - host.at);
        } else if (host.at) {
            break;
        }
    }
    return host.at && looks_like_host(host) && !ends_in_job_id(host) && !memchr(host.at, '_', host.length) &&
                   !memmem(host.at, host.length, "rank", 4)
               ? host
               : (struct keel_span){0};
}

/* The number after the last `word` in the text, with or without a separator; *stop follows it. */
static int32_t number_after(const char *text, const char *word, const char **stop)
{
    int32_t number = KEEL_NONE;
    const char *end = text + strlen(text);
    for (const char *at = text; (at = strstr(at, word)); at++) {
        const char *digits = at + strlen(word);
        if (at > text && keel_is_letter(at[-1]))
            continue;
        if ((digits = keel_read_number(digits + (*digits && strchr("-_.", *digits)), end, &number)))
            *stop = digits;
    }
    return number;
}

static void read_numbers(struct keel_place *place, const char *path, const char *own, const char *file)
{
    const char *end = path + strlen(path), *stop = end;
    place->pid = place->local = place->rank = KEEL_NONE;
    place->device = number_after(own, "device", &stop);
    place->master = number_after(file, "master", &stop) != KEEL_NONE;
    place->worker = KEEL_NONE;
    place->before_job = keel_read_text(file, end, "npu_info_before");
    place->after_job = keel_read_text(file, end, "npu_info_after");
    for (size_t i = 0; i < KEEL_COUNT_OF(worker_words) && place->worker == KEEL_NONE; i++)
        place->worker = number_after(file, worker_words[i], &stop);
    if (keel_read_text(file, end, "plog-") || keel_read_text(file, end, "device-")) {
        char *folders = keel_format("%.*s", (int)(file - path), path);
        place->device = number_after(folders, "device", &stop);
        if (!keel_read_text(keel_read_number(strchr(file, '-') + 1, end, &place->pid), end, "_"))
            place->pid = KEEL_NONE;
        free(folders);
    } else if ((place->attempt = number_after(own, "attempt", &stop)) != KEEL_NONE) {
        place->series = keel_hash(path, (size_t)(strstr(own, "attempt") - path));
        keel_read_number(keel_read_text(stop, end, "/"), end, &place->local); /* torchrun's --log-dir */
    } else if ((place->attempt = number_after(file, "slurm", &stop)) != KEEL_NONE) {
        place->series = keel_hash(path, (size_t)(file - path)) + 1;
    }
    if (keel_read_text(file, end, "/rsl.")) { /* WRF's rsl.error.0007 */
        keel_read_number(strrchr(file, '.') + 1, end, &place->rank);
    } else if (strstr(own, "local_rank") || strstr(own, "workerlog")) {
        place->local = number_after(own, strstr(own, "workerlog") ? "workerlog" : "rank", &stop);
    } else if (!strstr(own, "node_rank") && (place->rank = number_after(own, "rank", &stop)) != KEEL_NONE) {
        int32_t count; /* Keel's rank-R.N.log: N counts the rank's processes */
        if (keel_read_text(keel_read_number(keel_read_text(stop, end, "."), end, &count), end, ".log")) {
            place->attempt = count;
            place->series = keel_hash(path, (size_t)(stop - path));
        }
    }
}

/* "train.log.2.gz" is an older part of "train.log". */
static uint64_t read_rotation(struct keel_place *place, const char *path, struct keel_span file)
{
    const char *dot = memrchr(file.at, '.', file.length), *end = file.at + file.length;
    int32_t number;
    if (dot && end - dot <= 3 && keel_read_number(dot + 1, end, &number) == end &&
        (memmem(file.at, file.length, ".log.", 5) || memmem(file.at, file.length, ".out.", 5) ||
         IS_ONE_OF(((struct keel_span){file.at, (size_t)(dot - file.at)}), content_words))) {
        place->rotation = number + 1;
        end = dot;
    }
    return keel_hash(path, (size_t)(end - path));
}

static int32_t numbered(struct keel_map *map, uint64_t key)
{
    int32_t *number = keel_map_at(map, key);
    return *number = *number == KEEL_NONE ? (int32_t)map->count - 1 : *number;
}

void keel_read_paths(struct keel_case *c)
{
    const struct keel_sources *sources = &c->logs->sources;
    struct keel_map streams = {0}, folders = {0};
    size_t shared = shared_length(sources);
    c->places = keel_allocate(sources->count, sizeof *c->places);
    for (size_t i = 0; i < sources->count; i++) {
        struct keel_place *place = &c->places[i];
        const char *path = sources->at[i].name, *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
        struct keel_span file = unwrapped((struct keel_span){name, strlen(name)});
        struct keel_span host = host_above_node(path, host_folder(path, shared));
        bool laid_out;
        size_t outer = (size_t)(outer_end(path, &laid_out) - path);
        place->host_from_folder = host.length || sources->at[i].host;
        if (!host.length && !laid_out)
            host = host_in_file_name(file);
        place->host =
            sources->at[i].host ? sources->at[i].host : keel_names_add(&c->logs->names, host.at, host.length);
        place->folder = numbered(&folders, keel_hash(path, outer));
        uint64_t stream = read_rotation(place, path, file);
        place->stream = numbered(&streams, stream);
        read_numbers(place, path, path + shared, name);
    }
    keel_map_free(&streams);
    keel_map_free(&folders);
}
