/* MindIO TFT's two C calls, for frameworks that update the optimizer outside Python.
 *
 * They are tft_start_updating_os and tft_end_updating_os of the Python package keel.tft, whose processor must
 * be running in this process. Any thread may call them; they take Python's lock for a moment, and the first
 * blocks while a fault is dealt with. Both return 0, or 1 if the training is to stop or the call is wrong. */
#ifndef KEEL_TFT_H
#define KEEL_TFT_H

#include <keel/keel.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The optimizer's update begins. backup_step is the step of the application's own copy, or -1. */
KEEL_API int MindioTtpSetOptimStatusUpdating(int64_t backup_step);

/* The update has ended, and the state is that of `step`. */
KEEL_API int MindioTtpSetOptimStatusFinished(int64_t step);

#ifdef __cplusplus
}
#endif
#endif
