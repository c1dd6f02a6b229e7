#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "base/log_file.h"

#define SHARED_LOG "logs/ttp_log.log"
/* cmocka's assertions cannot report from a child process. */
#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), _exit(1)))

enum {
    PROCESSES = 4,
    THREADS = 2,
    WRITERS = PROCESSES * THREADS,
    LINES = 4000,
    PADDING = 1000,
    NOBODY = 65534
};

static char scratch[64];
static struct keel_error err;

static int enter_scratch(void **state)
{
    (void)state;
    alarm(300); /* A log that blocks must end the test, not hang it. */
    snprintf(scratch, sizeof scratch, "/tmp/keel-test-log-XXXXXX");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int leave_scratch(void **state)
{
    (void)state;
    keel_log_close();
    return nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static int open_log(char *dir, int mode)
{
    return keel_log_open(&(struct keel_log_options){.dir = dir, .level = KEEL_INFO, .mode = mode}, "rank 3",
                         &err);
}

static void log_to_stdout(int fd)
{
    REQUIRE(dup2(fd, STDOUT_FILENO) == STDOUT_FILENO);
    REQUIRE(keel_log_open(&(struct keel_log_options){.dir = "logs", .to_stdout = true}, "agent", NULL) ==
            KEEL_OK);
}

/* The start of a file, valid until the next call. */
static const char *head_of(const char *path)
{
    static char text[16384];
    int fd = open(path, O_RDONLY);
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    assert_true(length >= 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

static void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("no \"%s\" in \"%s\"", part, text);
}

static struct stat status_of(const char *path)
{
    struct stat status = {0};
    assert_int_equal(lstat(path, &status), 0);
    return status;
}

static pid_t start_child(void (*body)(int), int argument)
{
    pid_t pid = fork();
    if (pid == 0) {
        alarm(240);
        body(argument);
        _exit(0);
    }
    assert_true(pid > 0);
    return pid;
}

static void assert_succeeds(pid_t pid)
{
    int status;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_int_equal(status, 0);
}

static void fill_live_file(void)
{
    assert_int_equal(truncate(SHARED_LOG, KEEL_LOG_FILE_BYTES), 0);
}

static void lines_carry_level_and_writer_and_respect_the_level(void **state)
{
    (void)state;
    keel_log(KEEL_ERROR, "too early");
    mode_t mask = umask(077);
    assert_int_equal(open_log("a/b/logs", KEEL_LOG_ONLY_ONE), KEEL_OK);
    umask(mask);
    keel_log(KEEL_DEBUG, "too fine");
    keel_log(KEEL_WARNING, "step %d\nof two", 7);
    keel_log_close();
    keel_log(KEEL_ERROR, "too late");
    const char *text = head_of("a/b/logs/ttp_log.log");
    assert_contains(text, "Z WARNING ");
    assert_contains(text, " rank 3: step 7 of two\n");
    assert_null(strstr(text, "too "));
    assert_int_equal(status_of("a/b/logs/ttp_log.log").st_mode & 0777, 0640);
}

static void a_long_message_is_cut_to_one_line(void **state)
{
    (void)state;
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_OK);
    keel_log(KEEL_INFO, "%09000d", 1);
    const char *text = head_of(SHARED_LOG);
    assert_int_equal(strlen(text), 4096);
    assert_string_equal(text + 4091, "0...\n");
}

static void log_number(int number)
{
    keel_log(KEEL_INFO, "number %d", number);
}

static const char *log_of_process(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, SHARED_LOG ".%d", (int)pid);
    return head_of(path);
}

static void each_process_has_its_own_file_even_after_a_fork(void **state)
{
    (void)state;
    assert_int_equal(open_log("logs", KEEL_LOG_PER_PROC), KEEL_OK);
    pid_t child = start_child(log_number, 2);
    assert_succeeds(child);
    log_number(1);
    assert_contains(log_of_process(child), "number 2\n");
    assert_contains(log_of_process(getpid()), "number 1\n");
    assert_null(strstr(log_of_process(getpid()), "number 2"));
    assert_int_equal(access(SHARED_LOG, F_OK), -1);
}

static void *write_lines(void *writer)
{
    for (int line = 0; line < LINES; line++)
        keel_log(KEEL_INFO, "<%d %d %0*d>", *(int *)writer, line, PADDING, 0);
    return NULL;
}

static void write_from_threads(int process)
{
    pthread_t threads[THREADS];
    int writers[THREADS];
    REQUIRE(open_log("logs", KEEL_LOG_ONLY_ONE) == KEEL_OK);
    for (int i = 0; i < THREADS; i++) {
        writers[i] = process * THREADS + i;
        REQUIRE(pthread_create(&threads[i], NULL, write_lines, &writers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

static void tally_lines(const char *path, int seen[WRITERS][LINES])
{
    char text[8192];
    FILE *file = fopen(path, "r");
    assert_non_null(file);
    while (fgets(text, sizeof text, file)) {
        char *next = strchrnul(text, '<');
        assert_int_equal(*next, '<');
        long writer = strtol(next + 1, &next, 10), line = strtol(next, &next, 10);
        assert_int_equal(strspn(next + 1, "0"), PADDING);
        assert_string_equal(next + 1 + PADDING, ">\n");
        assert_true(writer < WRITERS && line < LINES);
        seen[writer][line]++;
    }
    fclose(file);
}

static void many_writers_lose_no_line_across_rotations(void **state)
{
    (void)state;
    pid_t children[PROCESSES];
    for (int i = 0; i < PROCESSES; i++)
        children[i] = start_child(write_from_threads, i);
    for (int i = 0; i < PROCESSES; i++)
        assert_succeeds(children[i]);
    static int seen[WRITERS][LINES];
    glob_t files;
    assert_int_equal(glob("logs/*", 0, NULL, &files), 0);
    assert_in_range(files.gl_pathc, 2, 4);
    for (size_t i = 0; i < files.gl_pathc; i++)
        tally_lines(files.gl_pathv[i], seen);
    globfree(&files);
    for (int writer = 0; writer < WRITERS; writer++)
        for (int line = 0; line < LINES; line++)
            assert_int_equal(seen[writer][line], 1);
}

static void rotation_keeps_the_newest_five_files(void **state)
{
    (void)state;
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_OK);
    assert_int_equal(truncate(SHARED_LOG, 10 * 1024 * 1024 - 1), 0);
    log_number(0);
    assert_int_equal(access(SHARED_LOG ".old1", F_OK), -1);
    for (int number = 1; number <= 6; number++) {
        fill_live_file();
        log_number(number);
    }
    assert_contains(head_of(SHARED_LOG), "number 6\n");
    assert_contains(head_of(SHARED_LOG ".old1"), "number 5\n");
    assert_contains(head_of(SHARED_LOG ".old4"), "number 2\n");
    assert_int_equal(access(SHARED_LOG ".old5", F_OK), -1);
    assert_int_equal(status_of(SHARED_LOG).st_mode & 0777, 0640);
    assert_int_equal(status_of(SHARED_LOG ".old1").st_mode & 0777, 0440);
}

static void stop_while_rotating(int unused)
{
    (void)unused;
    REQUIRE(fcntl(open(SHARED_LOG, O_WRONLY), F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0);
    raise(SIGSTOP);
}

static void a_stopped_process_only_delays_the_rotation(void **state)
{
    (void)state;
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_OK);
    fill_live_file();
    int status;
    pid_t stopped = start_child(stop_while_rotating, 0);
    assert_int_equal(waitpid(stopped, &status, WUNTRACED), stopped);
    assert_true(WIFSTOPPED(status));
    log_number(1);
    kill(stopped, SIGKILL);
    waitpid(stopped, NULL, 0);
    assert_true(status_of(SHARED_LOG).st_size > KEEL_LOG_FILE_BYTES);
    log_number(2);
    assert_contains(head_of(SHARED_LOG), "number 2\n");
}

static void a_linked_folder_is_refused_but_links_above_it_are_not(void **state)
{
    (void)state;
    assert_int_equal(mkdir("real", 0700), 0);
    assert_int_equal(symlink("real", "link") | symlink("nowhere", "dangling"), 0);
    char *refused[] = {"link", "link/", "link//", "link/.", "./link/./", "dangling", NULL};
    for (char **path = refused; *path; path++) {
        assert_int_equal(open_log(*path, KEEL_LOG_ONLY_ONE), KEEL_EINVAL);
        assert_contains(err.text, "symbolic link");
    }
    assert_int_equal(open_log("link/logs/", KEEL_LOG_ONLY_ONE), KEEL_OK);
    assert_true(S_ISREG(status_of("real/" SHARED_LOG).st_mode));
}

static void only_a_regular_file_is_written(void **state)
{
    (void)state;
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_OK);
    assert_int_equal(unlink(SHARED_LOG) | symlink("../target", SHARED_LOG), 0);
    log_number(1);
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_EINVAL);
    assert_contains(err.text, SHARED_LOG ": it is a symbolic link");
    assert_int_equal(access("target", F_OK), -1);
    assert_int_equal(unlink(SHARED_LOG) | mkfifo(SHARED_LOG, 0600), 0);
    assert_int_equal(open_log("logs", KEEL_LOG_ONLY_ONE), KEEL_ESYS);
    assert_contains(err.text, "not a regular file");
}

static void open_unwritable_folders(int unused)
{
    (void)unused;
    REQUIRE(mkdir("logs", 0) == 0 && chmod("logs", 0555) == 0 && chmod(".", 0755) == 0);
    REQUIRE(geteuid() != 0 || setuid(NOBODY) == 0); /* root may write anywhere */
    REQUIRE(open_log("logs", KEEL_LOG_PER_PROC) == KEEL_ESYS);
    REQUIRE(strstr(err.text, "cannot write to the log directory logs: Permission denied"));
    REQUIRE(open_log("logs/a/b", KEEL_LOG_PER_PROC) == KEEL_ESYS);
    REQUIRE(strstr(err.text, "cannot create the log directory logs/a/b: Permission denied"));
}

static void an_unwritable_folder_is_named(void **state)
{
    (void)state;
    assert_succeeds(start_child(open_unwritable_folders, 0));
}

static void print_number(int number)
{
    log_to_stdout(open("stdout", O_WRONLY | O_CREAT, 0600));
    log_number(number);
}

static void printing_makes_no_file(void **state)
{
    (void)state;
    assert_succeeds(start_child(print_number, 5));
    assert_contains(head_of("stdout"), " agent: number 5\n");
    assert_int_equal(access("logs", F_OK), -1);
}

static void print_to_full_then_closed_pipe(int unused)
{
    (void)unused;
    static char text[1 << 20];
    int ends[2];
    REQUIRE(signal(SIGPIPE, SIG_DFL) != SIG_ERR && pipe(ends) == 0);
    log_to_stdout(ends[1]);
    write_lines(&(int){0});
    REQUIRE(read(ends[0], text, sizeof text) > 0);
    log_number(1);
    ssize_t length = read(ends[0], text, sizeof text);
    REQUIRE(length > 0 && memmem(text, (size_t)length, "number 1\n", 9));
    close(ends[0]);
    errno = EDOM;
    log_number(2);
    REQUIRE(errno == EDOM);
}

static void a_full_or_closed_pipe_does_no_harm(void **state)
{
    (void)state;
    assert_succeeds(start_child(print_to_full_then_closed_pipe, 0));
}

/* The limit on file size cuts a write short and then fails, as a full disk does, and adds a signal. */
static void run_out_of_room(int room)
{
    struct rlimit usual;
    REQUIRE(signal(SIGXFSZ, SIG_DFL) != SIG_ERR && getrlimit(RLIMIT_FSIZE, &usual) == 0);
    REQUIRE(open_log("logs", KEEL_LOG_ONLY_ONE) == KEEL_OK);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){(rlim_t)room, usual.rlim_max}) == 0);
    for (int number = 1; number <= 3; number++)
        log_number(number);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &usual) == 0);
    log_number(4);
}

static void lines_lost_for_lack_of_room_are_counted(void **state)
{
    (void)state;
    assert_succeeds(start_child(run_out_of_room, 10));
    const char *text = head_of(SHARED_LOG);
    assert_int_equal(text[10], '\n');
    assert_contains(text, "lines that could not be written: 3\n");
    assert_contains(text, "number 4\n");
}

static void use_up_descriptors(int unused)
{
    (void)unused;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}) == 0);
    REQUIRE(open_log("logs", KEEL_LOG_ONLY_ONE) == KEEL_OK);
    for (int number = 1; number <= 2; number++) {
        while (dup(STDERR_FILENO) >= 0)
            continue;
        log_number(number);
    }
}

static void a_process_that_is_out_of_descriptors_still_logs(void **state)
{
    (void)state;
    assert_succeeds(start_child(use_up_descriptors, 0));
    assert_contains(head_of(SHARED_LOG), "number 1\n");
    assert_contains(head_of(SHARED_LOG), "number 2\n");
}

#define IN_SCRATCH(test) cmocka_unit_test_setup_teardown(test, enter_scratch, leave_scratch)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_SCRATCH(lines_carry_level_and_writer_and_respect_the_level),
        IN_SCRATCH(a_long_message_is_cut_to_one_line),
        IN_SCRATCH(each_process_has_its_own_file_even_after_a_fork),
        IN_SCRATCH(many_writers_lose_no_line_across_rotations),
        IN_SCRATCH(rotation_keeps_the_newest_five_files),
        IN_SCRATCH(a_stopped_process_only_delays_the_rotation),
        IN_SCRATCH(a_linked_folder_is_refused_but_links_above_it_are_not),
        IN_SCRATCH(only_a_regular_file_is_written),
        IN_SCRATCH(an_unwritable_folder_is_named),
        IN_SCRATCH(printing_makes_no_file),
        IN_SCRATCH(a_full_or_closed_pipe_does_no_harm),
        IN_SCRATCH(a_process_that_is_out_of_descriptors_still_logs),
        IN_SCRATCH(lines_lost_for_lack_of_room_are_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
