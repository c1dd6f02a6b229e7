/* Hyperscan and libarchive, loaded on first use. With what they pull in they map 45 MB, which the same
 * program should not carry while it runs as an agent. */
#pragma once

#include <archive.h>
#include <archive_entry.h>
#include <hs.h>

#include <keel/keel.h>

#define KEEL_HYPERSCAN_FUNCTIONS(X)                                                                          \
    X(hs_alloc_scratch)                                                                                      \
    X(hs_compile_lit_multi)                                                                                  \
    X(hs_free_compile_error)                                                                                 \
    X(hs_free_database)                                                                                      \
    X(hs_free_scratch)                                                                                       \
    X(hs_scan)

#define KEEL_ARCHIVE_FUNCTIONS(X)                                                                            \
    X(archive_entry_filetype)                                                                                \
    X(archive_entry_hardlink)                                                                                \
    X(archive_entry_pathname)                                                                                \
    X(archive_entry_pathname_utf8)                                                                           \
    X(archive_error_string)                                                                                  \
    X(archive_format)                                                                                        \
    X(archive_read_data)                                                                                     \
    X(archive_read_free)                                                                                     \
    X(archive_read_new)                                                                                      \
    X(archive_read_next_header)                                                                              \
    X(archive_read_open)                                                                                     \
    X(archive_read_support_filter_bzip2)                                                                     \
    X(archive_read_support_filter_gzip)                                                                      \
    X(archive_read_support_filter_lz4)                                                                       \
    X(archive_read_support_filter_xz)                                                                        \
    X(archive_read_support_filter_zstd)                                                                      \
    X(archive_read_support_format_empty)                                                                     \
    X(archive_read_support_format_raw)                                                                       \
    X(archive_read_support_format_tar)                                                                       \
    X(archive_read_support_format_zip_streamable)

#define KEEL_FUNCTION_POINTER(name) __typeof__(name) *(name);

extern struct keel_libraries {
    KEEL_HYPERSCAN_FUNCTIONS(KEEL_FUNCTION_POINTER)
    KEEL_ARCHIVE_FUNCTIONS(KEEL_FUNCTION_POINTER)
} keel_libraries;

/* Fill keel_libraries, before any thread uses it. The libraries stay loaded. */
int keel_libraries_load(struct keel_error *err);
