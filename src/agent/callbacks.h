/* The application's callbacks, from outside: their time limit, and the order of the last ones. */
#pragma once

#include "agent/internal.h"

void keel_callbacks_on_notice(struct keel_agent *agent, struct keel_process *process,
                              const struct keel_message *notice);

/* Whether the process has a callback for the job's end that may yet be called. */
bool keel_callbacks_are_due(const struct keel_agent *agent, const struct keel_process *process);

/* The ending has begun. Returns true while the ranks must be left alone. */
bool keel_callbacks_hold_ending(struct keel_agent *agent);

void keel_callbacks_on_news(struct keel_agent *agent, const struct keel_item *news);

/* Between events. Returns true once, when the last ones are over. */
bool keel_callbacks_go_on(struct keel_agent *agent);
void keel_callbacks_close(struct keel_agent *agent);
