/* From paths to sources: walk folders, cut large logs into pieces, and read them on every core.
 * A thread has one file open at a time, and results keep the order of the walk. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "diagnose/libraries.h"
#include "diagnose/reader.h"

#define SMALLEST_PIECE (16 * KEEL_MIB)
#define LEAD (8 * KEEL_KIB)
#define BASE_BUDGET (56 * KEEL_MIB)
#define BUDGET_PER_FILE (2 * KEEL_KIB)
#define PROGRESS_AFTER (500 * KEEL_MS)
#define PROGRESS_EVERY (100 * KEEL_MS)
enum { MOST_THREADS = 64, PIECES_PER_THREAD = 4, BAR_WIDTH = 30, SAMPLES = 16, SAMPLE_SIZE = 2048 };

struct task {
    char *path;
    const char *problem; /* known before reading */
    bool piece;
    off_t start, end; /* of a piece; an end of 0 is the file's */
    size_t lead;
    uint64_t size; /* of the whole file, in its first task */
    struct keel_sources found;
};

struct gathering {
    struct keel_logs *logs;
    struct keel_search *search;
    int threads;
    KEEL_LIST(struct task) tasks;
    struct keel_map visited;
    uint64_t total;
    atomic_uint_fast64_t done;
    atomic_size_t next;
};

static void add_task(struct gathering *g, const char *path, struct task task)
{
    task.path = keel_format("%s", path);
    KEEL_PUSH(g->tasks, task);
}

/* A piece starts after a line's end, and reads the lines just before it for context. */
static bool find_cut(int fd, off_t near, off_t *cut, size_t *lead)
{
    char window[LEAD];
    if (pread(fd, window, sizeof window, near) != (ssize_t)sizeof window)
        return false;
    const char *first = memchr(window, '\n', sizeof window), *last = memrchr(window, '\n', sizeof window);
    if (!first || !last)
        return false;
    *cut = near + (last + 1 - window);
    *lead = (size_t)(last - first);
    return true;
}

static void add_file(struct gathering *g, const char *path, off_t size)
{
    char head[KEEL_STREAM_HEAD];
    struct task task = {.size = (uint64_t)size};
    off_t step = KEEL_GREATER((off_t)SMALLEST_PIECE, size / (g->threads * PIECES_PER_THREAD));
    int fd = g->threads > 1 && size >= 2 * step ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    g->total += (uint64_t)size;
    task.piece = fd >= 0 && read(fd, head, sizeof head) == (ssize_t)sizeof head &&
                 keel_is_plain_log((struct keel_span){head, sizeof head});
    for (off_t near = step; task.piece && near + step / 2 < size; near += step) {
        size_t lead;
        if (!find_cut(fd, near, &task.end, &lead))
            continue;
        add_task(g, path, task);
        task = (struct task){.piece = true, .start = task.end, .lead = lead};
    }
    add_task(g, path, task);
    if (fd >= 0)
        close(fd);
}

static int add_path(struct gathering *g, const char *path, bool named);

static int compare_entries(const struct dirent **a, const struct dirent **b)
{
    return strverscmp((*a)->d_name, (*b)->d_name);
}

static int add_folder(struct gathering *g, const char *path)
{
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, compare_entries);
    if (count < 0)
        return errno;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0) {
            char *inner = keel_format("%s%s%s", path, path[strlen(path) - 1] == '/' ? "" : "/", name);
            int cause = add_path(g, inner, false);
            if (cause)
                add_task(g, inner, (struct task){.problem = strerror(cause)});
            free(inner);
        }
        free(entries[i]);
    }
    free(entries);
    return 0;
}

/* Returns 0 or an errno. Only a pipe that the user `named` is read: another might never end. */
static int add_path(struct gathering *g, const char *path, bool named)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return errno;
    if (++*keel_map_at(&g->visited, keel_mix(status.st_dev, status.st_ino)) > 0)
        return 0; /* reached before, by a link or another argument */
    if (S_ISDIR(status.st_mode))
        return add_folder(g, path);
    if (S_ISREG(status.st_mode))
        add_file(g, path, status.st_size);
    else
        add_task(g, path,
                 (struct task){.problem = named && S_ISFIFO(status.st_mode) ? NULL : "not a regular file"});
    return 0;
}

static void read_piece(struct keel_reader *reader, const struct task *task, struct keel_file_stream *file)
{
    struct keel_source *source = keel_sources_add(reader->out, task->path);
    off_t start = task->start - (off_t)task->lead;
    source->continues = task->start > 0;
    if (task->end)
        file->left = (uint64_t)(task->end - start);
    if (lseek(file->fd, start, SEEK_SET) < 0)
        keel_stream_fail(&file->stream, strerror(errno));
    else
        keel_scan(reader, &file->stream, source, task->lead);
    keel_source_problem(source, file->stream.failure);
}

static void run_task(struct gathering *g, struct keel_reader *reader, struct task *task)
{
    bool piped = strcmp(task->path, "-") == 0;
    int fd = task->problem ? -1 : piped ? STDIN_FILENO : open(task->path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    struct keel_file_stream file;
    reader->out = &task->found;
    if (fd < 0) {
        const char *problem = task->problem ? task->problem : strerror(errno);
        keel_source_problem(keel_sources_add(reader->out, task->path), problem);
        return;
    }
    keel_file_stream_open(&file, fd, &g->done);
    if (task->piece)
        read_piece(reader, task, &file);
    else
        keel_read_file(reader, &file, piped ? "(standard input)" : task->path);
    if (!piped)
        close(fd);
}

static void *work(void *context)
{
    struct gathering *g = context;
    struct keel_reader *reader = keel_reader_create(g->logs, g->search);
    for (size_t i; (i = atomic_fetch_add(&g->next, 1)) < g->tasks.count;)
        run_task(g, reader, &g->tasks.at[i]);
    keel_reader_destroy(reader);
    return NULL;
}

static void draw_progress(const struct gathering *g, FILE *terminal)
{
    uint64_t done = atomic_load(&g->done), total = KEEL_GREATER(g->total, done);
    fputs("\rreading ", terminal);
    for (uint64_t i = 0; i < BAR_WIDTH && g->total; i++)
        fputc(i * total < done * BAR_WIDTH ? '#' : '.', terminal);
    fprintf(terminal, g->total ? " %.0f of %.0f MB" : "%.0f MB", (double)done / 1e6, (double)total / 1e6);
    fflush(terminal);
}

static void await_threads(const struct gathering *g, const pthread_t *threads, int count, FILE *terminal)
{
    int64_t began = keel_now();
    bool drawn = false;
    for (int i = 0; i < count;) {
        int64_t until = (int64_t)(keel_wall_time() * 1e9) + PROGRESS_EVERY;
        struct timespec deadline = {.tv_sec = until / KEEL_SECOND, .tv_nsec = until % KEEL_SECOND};
        if (pthread_timedjoin_np(threads[i], NULL, &deadline) != ETIMEDOUT) {
            i++;
        } else if (terminal && keel_now() - began > PROGRESS_AFTER) {
            draw_progress(g, terminal);
            drawn = true;
        }
    }
    if (drawn)
        fputs("\r\033[K", terminal);
}

static void run_tasks(struct gathering *g, FILE *terminal)
{
    pthread_t threads[MOST_THREADS];
    int started = 0;
    while (started < g->threads && (size_t)started < g->tasks.count &&
           pthread_create(&threads[started], NULL, work, g) == 0)
        started++;
    if (started == 0)
        work(g);
    await_threads(g, threads, started, terminal);
}

static void append_piece(struct keel_source *whole, struct keel_source *piece)
{
    KEEL_EACH (clue, piece->clues) {
        clue->line += whole->lines;
        KEEL_PUSH(whole->clues, *clue);
    }
    whole->lines += piece->lines;
    whole->bytes += piece->bytes;
    keel_source_problem(whole, piece->problem ? piece->problem : "");
    free(piece->clues.at);
    free(piece->name);
    free(piece->problem);
}

static void collect(struct gathering *g)
{
    struct keel_sources *all = &g->logs->sources;
    KEEL_EACH (task, g->tasks) {
        KEEL_EACH (source, task->found) {
            if (source->continues && all->count > 0)
                append_piece(&all->at[all->count - 1], source);
            else
                KEEL_PUSH(*all, *source);
        }
        free(task->found.at);
        free(task->path);
    }
    free(g->tasks.at);
}

/* The sample comes from where most bytes are: at even steps through all files, laid end to end. */
static int prepare_search(struct gathering *g, struct keel_error *err)
{
    char sample[SAMPLES * SAMPLE_SIZE];
    size_t length = 0, taken = 0;
    uint64_t before = 0, step = g->total / SAMPLES;
    KEEL_EACH (task, g->tasks) {
        for (; step >= SAMPLE_SIZE && taken < SAMPLES && taken * step + step / 2 < before + task->size;
             taken++) {
            int fd = open(task->path, O_RDONLY | O_CLOEXEC);
            if (fd < 0)
                continue;
            ssize_t got = pread(fd, sample + length, SAMPLE_SIZE, (off_t)(taken * step + step / 2 - before));
            length += got > 0 ? (size_t)got : 0;
            close(fd);
        }
        before += task->size;
    }
    return keel_search_create(&g->logs->rules->patterns, (struct keel_span){sample, length}, &g->search, err);
}

static int count_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MOST_THREADS;
}

int keel_logs_read(struct keel_logs *logs, char *const *paths, size_t count,
                   const struct keel_read_options *options, struct keel_error *err)
{
    struct gathering g = {.logs = logs, .threads = options->threads ? options->threads : count_cores()};
    int rc = keel_libraries_load(err), cause;
    bool piped = false;
    g.threads = KEEL_LESSER(g.threads, MOST_THREADS);
    pthread_mutex_init(&logs->names.lock, NULL);
    for (size_t i = 0; i < count && rc == KEEL_OK; i++) {
        if (strcmp(paths[i], "-") == 0)
            piped = true;
        else if ((cause = add_path(&g, paths[i], true)))
            rc = keel_fail(err, KEEL_ESYS, "cannot read %s: %s", paths[i], strerror(cause));
    }
    if (piped)
        add_task(&g, "-", (struct task){0});
    keel_map_free(&g.visited);
    logs->budget = (int64_t)(BASE_BUDGET + BUDGET_PER_FILE * g.tasks.count);
    if (rc == KEEL_OK && (rc = prepare_search(&g, err)) == KEEL_OK)
        run_tasks(&g, options->progress);
    collect(&g);
    keel_search_destroy(g.search);
    return rc;
}
