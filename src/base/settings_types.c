/* What each type of setting accepts. */
#include <arpa/inet.h>
#include <string.h>

#include "base/clock.h"
#include "base/devices.h"
#include "base/settings_table.h"
#include "base/text.h"
#include "base/util.h"

#define DIGITS "0123456789"
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

static bool made_of(const char *text, const char *letters)
{
    return text[strspn(text, letters)] == '\0';
}

/* Spaces next to a separator go; any others stay and spoil the value, so "1 2" is never read as 12. */
static void tidy_list(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        const char *next = in + strspn(in, " \t\r\n");
        bool at_separator = strchr(",:", *next) || out == text || strchr(",:", out[-1]);
        if (next == in || !at_separator)
            *out++ = *in;
    }
    out -= out - text > 1 && out[-1] == ',';
    *out = '\0';
}

/* ---- Numbers ---- */

static bool parse_quantity(const struct keel_setting *setting, char *text, int64_t *number)
{
    if (keel_is_word(text, "auto") && keel_is_word(setting->initial, "auto")) {
        *number = KEEL_AUTO;
        return true;
    }
    if (keel_is_word(text, "never") && setting->may_be_never) {
        *number = KEEL_NEVER;
        return true;
    }
    return keel_quantity_parse(text, setting->type->units, number) && *number >= setting->min &&
           *number <= setting->max;
}

static bool parse_ranks(const struct keel_setting *setting, char *text, int64_t *number)
{
    if (keel_is_word(text, "auto") || keel_is_word(text, "cpu"))
        *number = keel_usable_cpus();
    else if (keel_is_word(text, "gpu"))
        *number = keel_visible_gpus();
    else
        return parse_quantity(setting, text, number);
    *number = KEEL_LESSER(*number, setting->max);
    return *number >= setting->min;
}

/* torchrun writes a fixed number of nodes as N or N:N. */
static bool parse_nodes(const struct keel_setting *setting, char *text, int64_t *number)
{
    tidy_list(text);
    char *colon = strchr(text, ':');
    if (!colon)
        return parse_quantity(setting, text, number);
    int64_t most;
    *colon = '\0';
    return parse_quantity(setting, text, number) && parse_quantity(setting, colon + 1, &most) &&
           most == *number;
}

/* ---- Words ---- */

static bool parse_choice(const struct keel_setting *setting, char *text, int64_t *number)
{
    for (*number = 0; setting->choices[*number]; ++*number)
        if (keel_is_word(text, setting->choices[*number]))
            return true;
    return false;
}

static bool parse_switch(const struct keel_setting *setting, char *text, int64_t *number)
{
    (void)setting;
    static const char *const off_then_on[] = {"off", "on", "0", "1", "false", "true", "no", "yes"};
    for (size_t i = 0; i < KEEL_COUNT_OF(off_then_on); i++) {
        *number = (int64_t)(i % 2);
        if (keel_is_word(text, off_then_on[i]))
            return true;
    }
    return false;
}

static bool is_not_empty(char *text)
{
    return *text != '\0';
}

/* ---- Addresses ---- */

static bool is_host(char *text)
{
    struct in6_addr address;
    size_t length = strlen(text);
    if (length > 2 && text[0] == '[' && text[length - 1] == ']') {
        memmove(text, text + 1, length - 2);
        text[length - 2] = '\0';
    }
    if (strchr(text, ':'))
        return inet_pton(AF_INET6, text, &address) == 1;
    if (made_of(text, DIGITS "."))
        return inet_pton(AF_INET, text, &address) == 1;
    return length <= 253 && made_of(text, NAME_LETTERS ".-") && !strchr(".-", text[0]) && !strstr(text, "..");
}

static bool is_host_or_empty(char *text)
{
    return !*text || is_host(text);
}

void keel_endpoint_split(char *text, const char **port)
{
    char *colon = strrchr(text, ':');
    bool has_port = colon && (colon == strchr(text, ':') || colon[-1] == ']');
    *port = has_port ? colon + 1 : "";
    if (has_port)
        *colon = '\0';
}

static bool is_endpoint(char *text)
{
    char host[300];
    const char *port;
    int64_t number = 0;
    tidy_list(text);
    if (snprintf(host, sizeof host, "%s", text) >= (int)sizeof host)
        return false;
    keel_endpoint_split(host, &port);
    if (*port && !keel_quantity_parse(port, keel_no_units, &number))
        return false;
    return !*text || (is_host(host) && (number == 0 || (number >= 1024 && number <= 65535)));
}

/* ---- Lists ---- */

static bool is_module_list(char *text)
{
    tidy_list(text);
    return made_of(text, NAME_LETTERS ".,") && text[0] != ',' && !strstr(text, ",,");
}

static bool is_backend_map(char *text)
{
    tidy_list(text);
    if (!strchr(text, ':'))
        return made_of(text, NAME_LETTERS "-");
    for (const char *at = text;; at++) {
        size_t device = strspn(at, NAME_LETTERS);
        size_t name = device && at[device] == ':' ? strspn(at + device + 1, NAME_LETTERS "-") : 0;
        if (!name)
            return false;
        at += device + 1 + name;
        if (*at != ',')
            return !*at;
    }
}

/* Walk "RANK,RANK" or, with streams, "RANK:STREAMS,RANK:STREAMS". Returns -1 if the list is malformed, else
 * what it gives the wanted rank: its streams, or 1 for being listed; 0 if it is not there. */
static int search_ranks(const char *list, bool with_streams, int wanted)
{
    int found = 0;
    for (;; list++) {
        int64_t rank, value = 1;
        if (!keel_scan_digits(&list, &rank) || rank >= KEEL_MAX_LOCAL_RANKS)
            return -1;
        if (with_streams && (*list++ != ':' || !keel_scan_digits(&list, &value) || value > 3))
            return -1;
        if (rank == wanted)
            found = (int)value;
        if (*list != ',')
            return *list ? -1 : found;
    }
}

int keel_streams_of(const char *value, int local_rank)
{
    if (value[0] >= '0' && value[0] <= '3' && value[1] == '\0')
        return value[0] - '0';
    return search_ranks(value, true, local_rank);
}

bool keel_filter_admits(const char *value, int local_rank)
{
    return !*value || search_ranks(value, false, local_rank) > 0;
}

static bool is_stream_map(char *text)
{
    tidy_list(text);
    return keel_streams_of(text, 0) >= 0;
}

static bool is_rank_list(char *text)
{
    tidy_list(text);
    return !*text || search_ranks(text, false, 0) >= 0;
}

/* clang-format off */
const struct keel_value_type
    keel_count_type = {KEEL_STORE_INT64, "N", .units = keel_no_units, .parse = parse_quantity},
    keel_duration_type = {KEEL_STORE_INT64, "TIME", .units = keel_time_units, .parse = parse_quantity},
    keel_size_type = {KEEL_STORE_INT64, "SIZE", .units = keel_size_units, .parse = parse_quantity},
    keel_nodes_type = {KEEL_STORE_INT64, "N", ", or N:N; a job does not grow or shrink within MIN:MAX",
                       .units = keel_no_units, .parse = parse_nodes},
    keel_ranks_type = {KEEL_STORE_INT64, "N", ", auto, cpu, or gpu if a GPU is visible",
                       .units = keel_no_units, .parse = parse_ranks},
    keel_choice_type = {KEEL_STORE_ENUM, "WORD", .parse = parse_choice},
    keel_switch_type = {KEEL_STORE_BOOL, "", "0 or 1, off or on", .parse = parse_switch},
    keel_text_type = {KEEL_STORE_STRING, "TEXT", .range = "any text"},
    keel_file_type = {KEEL_STORE_STRING, "FILE", .range = "a path", .is_path = true},
    keel_folder_type = {KEEL_STORE_STRING, "DIR", "a path", .check = is_not_empty, .is_path = true},
    keel_host_type = {KEEL_STORE_STRING, "HOST", "a host name or an IP address", .check = is_host},
    keel_optional_host_type = {KEEL_STORE_STRING, "HOST", "a host name or an IP address",
                               .check = is_host_or_empty},
    keel_command_type = {KEEL_STORE_STRING, "COMMAND", "a shell command", .keeps_quotes = true},
    keel_endpoint_type = {KEEL_STORE_STRING, "HOST[:PORT]",
                          "HOST or HOST:PORT, with a port of 0 or 1024 to 65535", .check = is_endpoint},
    keel_modules_type = {KEEL_STORE_STRING, "MODULES", "module names between commas", .check = is_module_list},
    keel_backends_type = {KEEL_STORE_STRING, "BACKENDS", "a name, or by device as in cuda:nccl,cpu:gloo",
                          .check = is_backend_map},
    keel_streams_type = {KEEL_STORE_STRING, "STREAMS", "0 to 3, or by local rank as in 0:1,1:3",
                         .check = is_stream_map},
    keel_rank_list_type = {KEEL_STORE_STRING, "RANKS", "local ranks between commas", .check = is_rank_list};
/* clang-format on */
