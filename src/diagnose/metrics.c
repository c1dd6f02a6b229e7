/* FaultDiag's metric files, each reduced to one clue for a device or a process; slow.c compares them. */
#include <jansson.h>
#include <stdlib.h>

#include "base/text.h"
#include "diagnose/reader.h"

#define LARGEST_TABLE (32 * KEEL_MIB)
#define LARGEST_JSON (8 * KEEL_MIB) /* parsed, it takes ten times as much */
enum { MOST_COLUMNS = 128, MOST_DEVICES = 256, SUSTAINED = 4 };

enum column { DEVICE, NPU, CLOCK, RATED, HEAT, PAUSES, SENT, COLUMNS };
static const char *const column_names[COLUMNS] = {
    "dev_id", "npu_index", "freq", "rated_freq", "temp", "mac_rx_pfc_pkt_num", "roce_tx_all_pkt_num"};

struct device {
    int64_t samples, line;
    double recent[SUSTAINED], peak, lowest, heat; /* `lowest`: the lowest clock that was sustained */
    double last_pauses, last_sent, pauses, sent;
};

struct table {
    int place[COLUMNS]; /* of each column in a row, or KEEL_NONE */
    char separator;
    struct device devices[MOST_DEVICES];
};

static void add_metric(struct keel_reader *reader, const char *id, struct keel_fields *fields, int64_t line,
                       char *text)
{
    if (keel_logs_afford(reader->logs, strlen(text), false)) {
        fields->flags = LINE_SYSTEM;
        struct keel_clue clue =
            keel_clue_make(reader->logs, keel_rules_find(reader->logs->rules, id), fields);
        clue.line = line;
        clue.text = text;
        KEEL_PUSH(reader->source->clues, clue);
    } else {
        free(text);
    }
}

static int32_t whole(double value)
{
    return value > 0 ? (int32_t)KEEL_LESSER(value, INT32_MAX) : 0;
}

static int split(char *row, char separator, char **cells)
{
    int count = 0;
    for (bool more = true; more && count < MOST_COLUMNS; row++) {
        cells[count] = row;
        for (bool quoted = false; *row && (quoted || *row != separator); row++)
            quoted ^= *row == '"';
        more = *row;
        *row = '\0';
        keel_trim(cells[count++]);
    }
    return count;
}

static bool read_header(struct table *table, char *row)
{
    char *cells[MOST_COLUMNS];
    table->separator = row[strcspn(row, ",;\t|")];
    int count = split(row, table->separator, cells);
    memset(table->place, 0xff, sizeof table->place);
    for (int i = 0; i < count; i++) {
        for (char *c = cells[i]; (c = strpbrk(c, " -"));)
            *c = '_';
        int column = keel_name_index(column_names, COLUMNS, cells[i]);
        if (column != KEEL_NONE)
            table->place[column == NPU ? DEVICE : column] = i;
    }
    return table->place[DEVICE] >= 0 &&
           (table->place[CLOCK] >= 0 || (table->place[PAUSES] >= 0 && table->place[SENT] >= 0));
}

static void add_sample(struct device *device, const double *values, int64_t line)
{
    double highest = 0;
    device->recent[device->samples++ % SUSTAINED] = values[CLOCK];
    device->peak = KEEL_GREATER(device->peak, KEEL_GREATER(values[CLOCK], values[RATED]));
    for (int i = 0; i < SUSTAINED; i++)
        highest = KEEL_GREATER(highest, device->recent[i]);
    if (device->samples == SUSTAINED || (device->samples > SUSTAINED && highest < device->lowest)) {
        device->lowest = highest;
        device->heat = values[HEAT];
        device->line = line;
    }
    if (device->samples > 1 && values[PAUSES] >= device->last_pauses && values[SENT] >= device->last_sent) {
        device->pauses += values[PAUSES] - device->last_pauses; /* counters that fell were reset */
        device->sent += values[SENT] - device->last_sent;
    }
    device->last_pauses = values[PAUSES];
    device->last_sent = values[SENT];
}

/* These are whole numbers, so a sign before exactly three digits separates thousands. */
static bool read_number(char *cell, double *value)
{
    char *out = cell, *end;
    for (const char *at = cell; *at; at++) {
        bool groups =
            at > cell && strchr(",. ", *at) && strspn(at + 1, "0123456789") == 3 && !strpbrk(at, "eE");
        if (!groups && !(*at & 0x80)) /* nor the bytes of a no-break space */
            *out++ = (char)(*at == ',' ? '.' : *at);
    }
    *out = '\0';
    *value = strtod(cell, &end);
    return end > cell;
}

static bool read_row(struct table *table, char *row, int64_t line)
{
    char *cells[MOST_COLUMNS];
    double values[COLUMNS] = {0};
    int count = split(row, table->separator, cells);
    for (int column = 0; column < COLUMNS; column++) {
        int place = table->place[column];
        if (place == KEEL_NONE)
            continue;
        if (place >= count || (!read_number(cells[place], &values[column]) && column != HEAT))
            return false;
    }
    if (!(values[DEVICE] >= 0 && values[DEVICE] < MOST_DEVICES))
        return false;
    add_sample(&table->devices[(int)values[DEVICE]], values, line);
    return true;
}

static void report_device(struct keel_reader *reader, const struct table *table, int id)
{
    const struct device *device = &table->devices[id];
    struct keel_fields fields;
    keel_fields_clear(&fields);
    fields.number[F_DEVICE] = id;
    if (table->place[CLOCK] >= 0 && device->samples >= SUSTAINED) {
        fields.number[F_SEQ] = whole(device->lowest);
        fields.number[F_DONE] = whole(device->peak);
        fields.number[F_STATUS] = whole(device->heat);
        add_metric(reader, "metric.clock", &fields, device->line,
                   keel_format("device %d: at most %d MHz for %d samples, at %d C; its peak is %d MHz", id,
                               whole(device->lowest), SUSTAINED, whole(device->heat), whole(device->peak)));
    } else if (device->sent > 0) {
        fields.number[F_SEQ] = whole(device->pauses / device->sent * 1e6);
        add_metric(reader, "metric.pauses", &fields, KEEL_GREATER(device->line, 1),
                   keel_format("device %d: %d pause frames received for a million RoCE packets sent", id,
                               fields.number[F_SEQ]));
    }
}

static char *next_row(char **rest)
{
    char *row = *rest, *stop = row + strcspn(row, "\r\n");
    *rest = stop + (*stop != '\0') + (stop[0] == '\r' && stop[1] == '\n');
    *stop = '\0';
    return row;
}

static void read_table(struct keel_reader *reader, char *text)
{
    struct table *table = keel_allocate(1, sizeof *table);
    struct keel_source *source = reader->source;
    for (bool headed = false; *text;) {
        char *row = next_row(&text), problem[96];
        bool has_numbers = row[strcspn(row, "0123456789")] && keel_is_digit(row[strspn(row, " \"")]);
        source->lines++;
        if (!headed) {
            headed = read_header(table, row);
        } else if (!read_row(table, row, source->lines) && has_numbers) {
            snprintf(problem, sizeof problem, "line %jd was passed over: it needs plain numbers",
                     (intmax_t)source->lines);
            keel_source_problem(source, problem);
        }
    }
    for (int id = 0; id < MOST_DEVICES; id++)
        report_device(reader, table, id);
    free(table);
}

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Samples are [time, "percent"]. */
static void report_process(struct keel_reader *reader, int32_t pid, const json_t *samples)
{
    size_t count = json_array_size(samples);
    if (count < SUSTAINED)
        return;
    double *values = keel_allocate(count, sizeof *values);
    struct keel_fields fields;
    for (size_t i = 0; i < count; i++) {
        const json_t *value = json_array_get(json_array_get(samples, i), 1);
        values[i] =
            whole(json_is_string(value) ? strtod(json_string_value(value), NULL) : json_number_value(value));
    }
    qsort(values, count, sizeof *values, compare_doubles);
    keel_fields_clear(&fields);
    fields.number[F_PID] = pid;
    fields.number[F_SEQ] = whole(values[count / 2]);
    add_metric(reader, "metric.cpu", &fields, 1,
               keel_format("process %d: a median of %d%% of one core", pid, fields.number[F_SEQ]));
    free(values);
}

static void read_host_metrics(struct keel_reader *reader, const char *text)
{
    json_t *root = json_loads(text, 0, NULL);
    if (!root)
        keel_source_problem(reader->source, "host metrics that are not valid JSON");
    for (void *it = json_object_iter(root); it; it = json_object_iter_next(root, it)) {
        const char *name = strstr(json_object_iter_key(it), "node_cpu_");
        int32_t pid;
        if (name && keel_read_number(name + strlen("node_cpu_"), name + strlen(name), &pid))
            report_process(reader, pid, json_object_iter_value(it));
    }
    json_decref(root);
}

static bool is_host_metrics(struct keel_span head)
{
    const char *end = head.at + head.length, *at = head.at;
    while (at < end && *at && strchr("{ \t\r\n", *at))
        at++;
    return memchr(head.at, '{', (size_t)(at - head.at)) &&
           (keel_read_text(at, end, "\"ma_node_") || keel_read_text(at, end, "\"node_")) &&
           memchr(at, '[', KEEL_LESSER((size_t)(end - at), 40));
}

bool keel_is_metrics(struct keel_span head)
{
    char text[KEEL_STREAM_HEAD + 1] = {0},
                                 *rest = memcpy(text, head.at, KEEL_LESSER(head.length, KEEL_STREAM_HEAD));
    struct table table;
    for (int row = 0; row < 8 && *rest; row++) /* a title may stand above the header */
        if (read_header(&table, next_row(&rest)))
            return true;
    return is_host_metrics(head);
}

void keel_read_metrics(struct keel_reader *reader, struct keel_stream *stream, struct keel_source *source)
{
    bool json = is_host_metrics(keel_stream_peek(stream));
    size_t length;
    char *text = keel_stream_slurp(stream, json ? LARGEST_JSON : LARGEST_TABLE, &length);
    reader->source = source;
    source->bytes = (int64_t)length;
    if (json)
        read_host_metrics(reader, text);
    else
        read_table(reader, text);
    free(text);
}
