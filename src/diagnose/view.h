/* Reading the diagnosis, for those who print it. Its texts hold no control characters. */
#pragma once

#include <stdio.h>

#include "base/json.h"

void keel_print_escaped(const char *text, FILE *out);
void keel_draw_timeline(const json_t *charts, FILE *out);
void keel_draw_waits(const json_t *charts, FILE *out);
