/* `keel diagnose` without its costs of starting: the built-in rules are read once, and no thread is made. */
#pragma once

#include "diagnose/diagnose.h"
#include "diagnose/rules.h"
#include "harness/fuzz.h"

const struct keel_rules *builtin_rules(void);

/* The diagnosis, checked and printed in every form; or NULL if the inquiry was refused. */
json_t *checked_diagnosis(struct keel_inquiry inquiry);
