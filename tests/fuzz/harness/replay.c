/* Run a target on the files named. The product must refuse those whose names begin with "bad-", and take the
 * others: so a seed cannot go stale unnoticed when a format changes. */
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "harness/fuzz.h"

static bool replay(const char *path)
{
    static char data[KEEL_MIB];
    FILE *file = fopen(path, "re");
    CHECK(file);
    size_t size = fread(data, 1, sizeof data, file);
    CHECK(feof(file));
    fclose(file);
    fprintf(stderr, "%s\n", path);
    bool is_bad = strncmp(basename(path), "bad-", strlen("bad-")) == 0;
    if (fuzz_bytes(data, size) != is_bad)
        return true;
    fprintf(stderr, "FAILED: it was %s\n", is_bad ? "taken" : "refused");
    return false;
}

int main(int argc, char **argv)
{
    bool passed = argc > 1;
    for (int i = 1; i < argc; i++)
        passed &= replay(argv[i]);
    return !passed;
}
