/* The status as Prometheus metrics. A textfile collector takes no timestamps, and Prometheus itself uses the
 * label `job`. */
#include "status/status.h"

#include <string.h>

struct metric {
    const char *key, *name, *type, *help;
};

static const struct metric of_job[] = {
    {"time", "keel_status_timestamp_seconds", "gauge", "When these metrics were taken."},
    {"epoch", "keel_epoch", "gauge", "The job's epoch, which rises with every fault."},
    {"recent_recoveries", "keel_recent_recoveries", "gauge", "Recoveries that count against --max-restarts."},
};

static const struct metric of_rank[] = {
    {"step", "keel_rank_step", "gauge", "The step that the rank is in."},
    {"step_seconds", "keel_rank_step_seconds", "gauge", "What a step usually takes."},
    {"still_seconds", "keel_rank_still_seconds", "gauge", "Time since the rank was seen to get anywhere."},
    {"waited_seconds", "keel_rank_waited_seconds_total", "counter", "Time spent waiting for others."},
    {"cost", "keel_rank_straggler_cost_ratio", "gauge",
     "The share of the job's time that a straggler costs."},
};

struct printer {
    FILE *out;
    const char *job_id;
};

static void introduce(struct printer printer, const char *name, const char *type, const char *help)
{
    fprintf(printer.out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* No label's value needs escaping: all are ids, numbers or Keel's own words. */
static void sample(struct printer printer, const char *name, const char *label, const char *text,
                   double value)
{
    fprintf(printer.out, "%s{job_id=\"%s\"", name, printer.job_id);
    if (label)
        fprintf(printer.out, ",%s=\"%s\"", label, text);
    fprintf(printer.out, "} %.15g\n", value);
}

/* Counts of 0 are given too, so that an alert has a series to watch. */
static void count_by(struct printer printer, const char *name, const char *help, const json_t *list,
                     const char *key, const char *const *values, size_t value_count)
{
    introduce(printer, name, "gauge", help);
    for (size_t value = 0; value < value_count; value++) {
        int count = 0;
        for (size_t i = 0; i < json_array_size(list); i++)
            count += strcmp(keel_text_at(json_array_get(list, i), key), values[value]) == 0;
        sample(printer, name, key, values[value], count);
    }
}

static void print_of_ranks(struct printer printer, const struct metric *metric, const json_t *ranks)
{
    introduce(printer, metric->name, metric->type, metric->help);
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *value = json_object_get(json_array_get(ranks, i), metric->key);
        char rank[24];
        snprintf(rank, sizeof rank, "%zu", i);
        if (value)
            sample(printer, metric->name, "rank", rank, json_number_value(value));
    }
}

static void print_healths(struct printer printer, const json_t *ranks)
{
    introduce(printer, "keel_rank_health", "gauge", "1, with the rank's health as a label.");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        fprintf(printer.out, "keel_rank_health{job_id=\"%s\",rank=\"%zu\",health=\"%s\"} 1\n", printer.job_id,
                i, keel_text_at(json_array_get(ranks, i), "health"));
}

void keel_status_print_metrics(const json_t *status, FILE *out)
{
    struct printer printer = {out, keel_text_at(status, "job")};
    const json_t *ranks = json_object_get(status, "ranks");
    introduce(printer, "keel_job_state", "gauge", "1, with the job's state as a label.");
    sample(printer, "keel_job_state", "state", keel_text_at(status, "state"), 1);
    for (const struct metric *metric = of_job; metric < of_job + KEEL_COUNT_OF(of_job); metric++) {
        introduce(printer, metric->name, metric->type, metric->help);
        sample(printer, metric->name, NULL, NULL, json_number_value(json_object_get(status, metric->key)));
    }
    introduce(printer, "keel_vacant_places", "gauge", "Lost nodes whose ranks no other has taken over.");
    sample(printer, "keel_vacant_places", NULL, NULL,
           (double)json_array_size(json_object_get(status, "vacant")));
    count_by(printer, "keel_nodes", "Nodes in each role.", json_object_get(status, "nodes"), "role",
             keel_node_roles, KEEL_ROLES);
    count_by(printer, "keel_ranks", "Ranks in each state of health.", ranks, "health", keel_health_names,
             KEEL_HEALTHS);
    print_healths(printer, ranks);
    for (size_t i = 0; i < KEEL_COUNT_OF(of_rank); i++)
        print_of_ranks(printer, &of_rank[i], ranks);
}
