/* The agent's part in checkpoints. It follows the rounds that the view orders (control/saving.h), with one
 * chore at a time. */
#pragma once

#include "agent/chore.h"
#include "control/view.h"

struct keel_saver;

int keel_saver_open(struct keel_agent *agent, struct keel_error *err);
void keel_saver_refuse_callers(struct keel_agent *agent); /* before the desk closes */
void keel_saver_close(struct keel_agent *agent);

/* Between events. */
void keel_saver_go_on(struct keel_agent *agent);

void keel_saver_on_news(struct keel_agent *agent, const struct keel_item *news);
void keel_saver_on_kept(struct keel_agent *agent, uint64_t step); /* KEEL_MSG_KEPT */

/* For an agent that joins late: the last checkpoint's path. The first takes over `rest`; the second returns
 * that, or NULL for nonsense. */
struct keel_blob *keel_saver_pack(const struct keel_agent *agent, struct keel_blob *rest);
struct keel_blob *keel_saver_unpack(struct keel_agent *agent, const struct keel_blob *baggage);

/* Have the last snapshot saved, though the job may go on. */
void keel_saver_wish(struct keel_agent *agent);

/* The job ends, or this agent does: if the others are out of reach, it saves by itself. */
void keel_saver_owe(struct keel_agent *agent, enum keel_save_reason why);
void keel_saver_abandon(struct keel_agent *agent);

/* Of the checkpoint that the job's last save has left, or KEEL_NO_STEP. */
uint64_t keel_saver_final_step(const struct keel_agent *agent);

bool keel_saver_is_busy(const struct keel_agent *agent);
bool keel_saver_has_saved_alone(const struct keel_agent *agent);
bool keel_saver_is_loading(const struct keel_agent *agent); /* no rank may start */
bool keel_saver_has_state(const struct keel_agent *agent);  /* the job has had a snapshot */
