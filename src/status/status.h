/* A running job's status: the JSON that docs/reference/formats.md describes, and the ways to print it. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/json.h"
#include "watch/standing.h"

#define KEEL_STATUS_WIDTH 110

/* The status's "ranks". */
json_t *keel_status_ranks(const struct keel_standing *standings, int world);

/* However many ranks there are, the table fits a screen. */
void keel_status_print_table(const json_t *status, bool colour, FILE *out);

/* In Prometheus's text format. */
void keel_status_print_metrics(const json_t *status, FILE *out);

/* -1 if it is not there. */
static inline long long keel_status_number(const json_t *object, const char *key)
{
    const json_t *number = json_object_get(object, key);
    return json_is_integer(number) ? json_integer_value(number) : -1;
}

/* Every value of a rank's "health". The first KEEL_ALARMING_HEALTHS need attention, the worst first. */
#define KEEL_HEALTHS 8
#define KEEL_ALARMING_HEALTHS 3
extern const char *const keel_health_names[KEEL_HEALTHS];

/* Every value of a node's "role". */
enum keel_node_role { KEEL_NODE_WORKING, KEEL_NODE_SPARE, KEEL_NODE_RETIRED, KEEL_NODE_LOST, KEEL_ROLES };
extern const char *const keel_node_roles[KEEL_ROLES];
