#include "diagnose/libraries.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

struct keel_libraries keel_libraries;

struct function {
    const char *name; /* NULL ends a table */
    void *pointer;
};

#define FUNCTION(name) {#name, &keel_libraries.name},

static int load(const char *file, const struct function *functions, struct keel_error *err)
{
    void *library = dlopen(file, RTLD_NOW), *address = library;
    for (; address && functions->name; functions++) {
        address = dlsym(library, functions->name);
        memcpy(functions->pointer, &address, sizeof address);
    }
    return address ? KEEL_OK : keel_fail(err, KEEL_ESYS, "reading logs needs %s: %s", file, dlerror());
}

int keel_libraries_load(struct keel_error *err)
{
    static const struct function hyperscan[] = {KEEL_HYPERSCAN_FUNCTIONS(FUNCTION){0}};
    static const struct function archive[] = {KEEL_ARCHIVE_FUNCTIONS(FUNCTION){0}};
    int rc = load("libhs.so.5", hyperscan, err);
    return rc == KEEL_OK ? load("libarchive.so.13", archive, err) : rc;
}
