/* What the command line cannot show: fields, the ranks' view and the parsers' edges. test_config.py has the
 * rest. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/devices.h"
#include "base/settings_table.h"
#include "base/text.h"
#include "base/util.h"

#define LOAD(...) load((char *[]){__VA_ARGS__, NULL})

enum { REFUSED = -1 };

static struct keel_config config;
static struct keel_error err;
static int rest;

static int reset(void **state)
{
    (void)state;
    keel_config_free(&config);
    return clearenv();
}

static int load(char **words)
{
    int count = 0;
    while (words[count])
        count++;
    keel_config_free(&config);
    return keel_config_load(&config, count, words, &rest, &err);
}

static void flags_reach_their_fields(void **state)
{
    (void)state;
    assert_int_equal(LOAD("-n4", "--master-port=2000", "--max_restarts", "3", "--on-fault", "exit",
                          "--stuck-after=2s", "--shutdown-timeout=3", "--snapshot-every=5",
                          "--record-limit=1K", "--memory-limit=2M", "--no-warm-spare", "-m",
                          "--log-level=error", "--log-stdout", "--log-mode=only_one", "-r1", "-t2",
                          "--log-dir=Logs"),
                     KEEL_OK);
    int64_t numbers[][2] = {
        {config.nproc, 4},
        {config.master_port, 2000},
        {config.max_restarts, 3},
        {config.on_fault, KEEL_ON_FAULT_EXIT},
        {config.stuck_after_ns, 2 * KEEL_SECOND},
        {config.shutdown_timeout_ns, 3 * KEEL_SECOND},
        {config.snapshot_every, 5},
        {config.record_limit, 1024},
        {config.memory_limit, 2 << 20},
        {config.log.level, KEEL_ERROR},
        {config.log.mode, KEEL_LOG_ONLY_ONE},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(numbers); i++)
        assert_int_equal(numbers[i][0], numbers[i][1]);
    assert_true(!config.warm_spare && config.module && !config.no_python && config.log.to_stdout);
    assert_string_equal(config.redirects, "1");
    assert_string_equal(config.tee, "2");
    assert_string_equal(config.log.dir, "Logs");
}

static void settings_for_many_nodes_reach_their_fields(void **state)
{
    (void)state;
    setenv("TTP_ACCLINK_CHECK_PERIOD_HOURS", "24", 1);
    setenv("COMEX_OFI_CQ_ENTRIES_COUNT", "9", 1);
    assert_int_equal(LOAD("--nnodes=5", "--node-rank=4", "--spare-nodes=2", "--retry-times=3",
                          "--join-timeout=6", "--node-timeout=7", "--replace-timeout=8", "--hook-timeout=9",
                          "--local-addr=[::1]", "--health-check=h", "--on-fault-exec=f", "--tls-cert=c",
                          "--tls-key=k", "--tls-ca=a", "--tls-crl=r", "--ofi-provider=net",
                          "--ofi-log-level=4"),
                     KEEL_OK);
    assert_true(config.nnodes == 5 && config.node_rank == 4 && config.spare_nodes == 2 &&
                config.retry_times == 3);
    assert_true(config.join_timeout_ns == 6 * KEEL_SECOND && config.node_timeout_ns == 7 * KEEL_SECOND &&
                config.replace_timeout_ns == 8 * KEEL_SECOND && config.hook_timeout_ns == 9 * KEEL_SECOND);
    assert_int_equal(config.tls.check_period_ns, 86400 * KEEL_SECOND);
    assert_string_equal(config.local_addr, "::1");
    assert_true(*config.health_check == 'h' && *config.on_fault_exec == 'f' &&
                *config.tls.certificate == 'c' && *config.tls.key == 'k' && *config.tls.authority == 'a' &&
                *config.tls.revocations == 'r');
    assert_int_equal(keel_config_export(&config, &err), KEEL_OK);
    keel_config_free(&config);
    assert_int_equal(keel_config_load_rank(&config, &err), KEEL_OK);
    assert_string_equal(config.net.provider, "net");
    assert_true(config.net.cq_entries == 9 && config.net.log_level == 4 && config.net.progress_thread);
}

static void rows_do_not_share_a_field_or_a_flag(void **state)
{
    (void)state;
    for (const struct keel_setting *a = keel_settings; a->name; a++) {
        assert_ptr_equal(keel_setting_find(a->name, strlen(a->name)), a);
        for (const struct keel_setting *b = keel_settings; b < a; b++)
            assert_true(a->offset != b->offset && (!a->letter || a->letter != b->letter));
    }
}

static void flags_end_where_the_command_begins(void **state)
{
    (void)state;
    assert_int_equal(LOAD("-n", "2", "train.py", "-n", "9", "--help"), KEEL_OK);
    assert_true(rest == 2 && config.nproc == 2 && !config.help);
    assert_int_equal(LOAD("--standalone", "--", "--odd-name"), KEEL_OK);
    assert_int_equal(rest, 2);
    assert_int_equal(LOAD("--warm-spare", "off", "--log-stdout", "train.py"), KEEL_OK);
    assert_true(rest == 3 && !config.warm_spare && config.log.to_stdout);
    assert_int_equal(LOAD("--no-python", "false"), KEEL_OK);
    assert_true(rest == 1 && config.no_python);
}

static void a_default_that_was_typed_counts_as_given(void **state)
{
    (void)state;
    setenv("TTP_LOG_PATH", "logs", 1);
    assert_int_equal(LOAD("--nproc=1"), KEEL_OK);
    assert_true(keel_config_given(&config, "log-dir") && keel_config_given(&config, "nproc-per-node"));
    assert_false(keel_config_given(&config, "master-port"));
    assert_int_equal(config.master_port, KEEL_AUTO);
    assert_string_equal(config.events, "");
}

static void ranks_load_what_the_agent_exported(void **state)
{
    (void)state;
    assert_int_equal(chdir("/usr"), 0);
    setenv("TTP_LOG_LEVEL", "ERROR", 1);
    assert_int_equal(LOAD("-n4", "--log-level=DEBUG", "--log-dir=My Logs", "--record-limit=1234567",
                          "--snapshot-every=7", "--log-mode=ONLY_ONE", "--log-stdout"),
                     KEEL_OK);
    assert_int_equal(keel_config_export(&config, &err), KEEL_OK);
    keel_config_free(&config);
    setenv("MASTER_PORT", "not for ranks to judge", 1);
    assert_int_equal(keel_config_load_rank(&config, &err), KEEL_OK);
    assert_string_equal(config.log.dir, "/usr/My Logs");
    assert_true(config.log.level == KEEL_DEBUG && config.log.mode == KEEL_LOG_ONLY_ONE &&
                config.log.to_stdout);
    assert_true(config.record_limit == 1234567 && config.snapshot_every == 7 && config.nproc == 1);
    keel_config_free(&config);
    setenv("KEEL_SNAPSHOT_EVERY", "0", 1);
    assert_int_equal(keel_config_load_rank(&config, &err), KEEL_EINVAL);
}

static void streams_and_filters_answer_by_rank(void **state)
{
    (void)state;
    assert_int_equal(LOAD("-r", "0:1, 12 : 2", "-t", "3", "--local-ranks-filter", "1, 10,"), KEEL_OK);
    assert_int_equal(keel_streams_of(config.redirects, 0), KEEL_STDOUT);
    assert_int_equal(keel_streams_of(config.redirects, 12), KEEL_STDERR);
    assert_int_equal(keel_streams_of(config.redirects, 1), 0);
    assert_int_equal(keel_streams_of(config.tee, 7), KEEL_STDOUT | KEEL_STDERR);
    assert_true(keel_filter_admits(config.local_ranks_filter, 10) && keel_filter_admits("", 5));
    assert_false(keel_filter_admits(config.local_ranks_filter, 0));
}

static int64_t parsed(const char *text, const struct keel_unit *units)
{
    int64_t value, again;
    char buffer[32];
    if (!keel_quantity_parse(text, units, &value))
        return REFUSED;
    assert_true(keel_quantity_parse(keel_quantity_format(buffer, value, units), units, &again));
    assert_int_equal(again, value);
    return value;
}

static void quantities_are_exact_and_never_wrap(void **state)
{
    (void)state;
    const struct keel_unit *plain = keel_no_units, *time = keel_time_units, *size = keel_size_units;
    assert_int_equal(parsed("9223372036854775807", plain), INT64_MAX);
    assert_int_equal(parsed("0.3", time), 300 * KEEL_MS);
    assert_int_equal(parsed(".5 MIN", time), 30 * KEEL_SECOND);
    assert_int_equal(parsed("0.99999999999999999999999s", time), KEEL_SECOND - 1);
    assert_int_equal(parsed("1.5GB", size), 1500000000);
    assert_int_equal(parsed("1.5g", size), 3 << 29);
    assert_int_equal(parsed("9223372036.854775807", time), INT64_MAX);
    assert_int_equal(parsed("9223372036.854775808", time), REFUSED);
    assert_int_equal(parsed("18446744073709551617", plain), REFUSED);
    assert_int_equal(parsed("16777217T", size), REFUSED);
    assert_int_equal(parsed("1.5", plain), REFUSED);
    const char *malformed[] = {"", ".", "s", "-1", "1e3", "0x10", "1,5", "1.2.3", "1 2", "nan", "2 weeks"};
    for (size_t i = 0; i < KEEL_COUNT_OF(malformed); i++)
        assert_int_equal(parsed(malformed[i], time), REFUSED);
}

static void a_gpu_list_ends_at_its_first_bad_entry(void **state)
{
    (void)state;
    assert_int_equal(keel_gpus_listed("3, 0,GPU-8932f937", 4), 3);
    assert_int_equal(keel_gpus_listed("0,2,-1,1", 4), 2);
    assert_int_equal(keel_gpus_listed("0,4,1", 4), 1);
    assert_int_equal(keel_gpus_listed("6,7,", 0), 2);
    assert_int_equal(keel_gpus_listed("", 4), 0);
}

static void sizes_and_durations_are_rounded_for_reading(void **state)
{
    (void)state;
    char buffer[32];
    assert_string_equal(keel_format_size(buffer, 1023), "1023 B");
    assert_string_equal(keel_format_size(buffer, 3 << 19), "1.5 MiB");
    assert_string_equal(keel_format_size(buffer, (1 << 20) - 1), "1.0 MiB");
    assert_string_equal(keel_format_size(buffer, UINT64_MAX), "16.0 EiB");
    assert_string_equal(keel_format_duration(buffer, 12345678), "12.3 ms");
    assert_string_equal(keel_format_duration(buffer, KEEL_SECOND - 1), "1.0 s");
    assert_string_equal(keel_format_duration(buffer, -90 * KEEL_SECOND), "-1.5 min");
}

#define ISOLATED(test) cmocka_unit_test_setup_teardown(test, reset, reset)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED(flags_reach_their_fields),
        ISOLATED(settings_for_many_nodes_reach_their_fields),
        ISOLATED(rows_do_not_share_a_field_or_a_flag),
        ISOLATED(flags_end_where_the_command_begins),
        ISOLATED(a_default_that_was_typed_counts_as_given),
        ISOLATED(ranks_load_what_the_agent_exported),
        ISOLATED(streams_and_filters_answer_by_rank),
        ISOLATED(quantities_are_exact_and_never_wrap),
        ISOLATED(a_gpu_list_ends_at_its_first_bad_entry),
        ISOLATED(sizes_and_durations_are_rounded_for_reading),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
