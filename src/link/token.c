/* The secret that the nodes of a job share when they have no certificates. */
#include "link/credentials.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>
#include <pwd.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define HOW_TO_MAKE "make one with `openssl rand -hex 32`"

enum { SHORTEST = 16, LONGEST = 4096, RANDOM_BYTES = 32 };

struct token {
    char text[LONGEST + 2];
    size_t size; /* above LONGEST if there was more */
};

static int find_default(char path[PATH_MAX], struct keel_error *err)
{
    const char *home = getenv("HOME");
    if (!home || !*home) {
        const struct passwd *user = getpwuid(geteuid());
        home = user ? user->pw_dir : NULL;
    }
    if (!home)
        return keel_fail(err, KEEL_EINVAL, "no home directory for the token; set KEEL_TOKEN or --token-file");
    snprintf(path, PATH_MAX, "%s/.keel/token", home);
    return KEEL_OK;
}

/* Whoever can write to the directory can swap the file. */
static int prepare_directory(const char *path, struct keel_error *err)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *directory = dirname(copy);
    struct stat status;
    if (stat(directory, &status) != 0) {
        if (mkdir(directory, 0700) == 0 || errno == EEXIST)
            return KEEL_OK;
        return keel_fail(err, KEEL_EINVAL, "cannot make %s for the token: %s; set KEEL_TOKEN or --token-file",
                         directory, strerror(errno));
    }
    if ((status.st_mode & (S_IWGRP | S_IWOTH)) && !(status.st_mode & S_ISVTX))
        return keel_fail(err, KEEL_EINVAL, "others may write to %s, which holds the token; run: chmod 700 %s",
                         directory, directory);
    return KEEL_OK;
}

static bool write_random_token(int fd)
{
    unsigned char bytes[RANDOM_BYTES];
    char text[2 * RANDOM_BYTES + 1];
    errno = EIO;
    if (RAND_priv_bytes(bytes, sizeof bytes) != 1 ||
        !OPENSSL_buf2hexstr_ex(text, sizeof text, NULL, bytes, sizeof bytes, '\0'))
        return false;
    text[sizeof text - 1] = '\n';
    return write(fd, text, sizeof text) == sizeof text && fsync(fd) == 0;
}

/* The file appears whole and never replaces another, so racing agents all read the winner's. NFS has links
 * but not the rename; some other file systems have only the rename. */
static int make_file(const char *path, struct keel_error *err)
{
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    bool made = fd >= 0 && write_random_token(fd) &&
                (link(draft, path) == 0 || errno == EEXIST ||
                 renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0 || errno == EEXIST);
    int cause = errno;
    if (fd >= 0) {
        close(fd);
        unlink(draft);
    }
    if (!made)
        return keel_fail(err, KEEL_EINVAL,
                         "cannot make the token file %s: %s; set KEEL_TOKEN or --token-file", path,
                         strerror(cause));
    return KEEL_OK;
}

static int read_private(int fd, const char *path, struct token *token, struct keel_error *err)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return keel_fail(err, KEEL_EINVAL, "the token file %s is not a regular file", path);
    if (status.st_uid != geteuid())
        return keel_fail(err, KEEL_EINVAL, "the token file %s belongs to user %u, not to you", path,
                         status.st_uid);
    if (status.st_mode & (S_IRWXG | S_IRWXO))
        return keel_fail(err, KEEL_EINVAL,
                         "the token file %s is open to others (mode %04o); run: chmod 600 %s", path,
                         status.st_mode & 0777, path);
    ssize_t size = read(fd, token->text, LONGEST + 1);
    if (size < 0)
        return keel_fail(err, KEEL_ESYS, "cannot read the token file %s: %s", path, strerror(errno));
    token->size = (size_t)size;
    return KEEL_OK;
}

static int read_file(const char *path, struct token *token, struct keel_error *err)
{
    int rc = prepare_directory(path, err);
    if (rc == KEEL_OK && access(path, F_OK) != 0 && errno == ENOENT)
        rc = make_file(path, err);
    if (rc != KEEL_OK)
        return rc;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return keel_fail(err, KEEL_EINVAL, "cannot open the token file %s: %s", path, strerror(errno));
    rc = read_private(fd, path, token, err);
    close(fd);
    return rc;
}

/* A token must come out the same from a file, a variable and any editor, so white space never counts. */
static int tidy(struct token *token, const char *source, struct keel_error *err)
{
    if (token->size > LONGEST)
        return keel_fail(err, KEEL_EINVAL, "the token in %s is over %d bytes; " HOW_TO_MAKE, source, LONGEST);
    size_t mark = strlen(BYTE_ORDER_MARK), kept = 0;
    for (size_t i = strncmp(token->text, BYTE_ORDER_MARK, mark) == 0 ? mark : 0; i < token->size; i++) {
        unsigned char letter = (unsigned char)token->text[i];
        if (letter > ' ')
            token->text[kept++] = (char)letter;
        else if (!letter || !strchr(" \t\r\n", letter))
            return keel_fail(err, KEEL_EINVAL,
                             "the token in %s is binary or UTF-16, not plain text; " HOW_TO_MAKE, source);
    }
    token->text[kept] = '\0';
    keel_trim(token->text);
    token->size = strlen(token->text);
    if (token->size < SHORTEST)
        return keel_fail(err, KEEL_EINVAL, "the token in %s has %zu characters and needs %d; " HOW_TO_MAKE,
                         source, token->size, SHORTEST);
    return KEEL_OK;
}

static int derive(struct token *token, const char *binding, unsigned char key[KEEL_KEY_SIZE],
                  struct keel_error *err)
{
    static char purpose[] = "keel control link";
    OSSL_PARAM inputs[] = {
        OSSL_PARAM_construct_utf8_string("digest", "SHA256", 0),
        OSSL_PARAM_construct_octet_string("key", token->text, token->size),
        OSSL_PARAM_construct_octet_string("salt", (char *)binding, strlen(binding) + 1),
        OSSL_PARAM_construct_octet_string("info", purpose, strlen(purpose)),
        OSSL_PARAM_construct_end(),
    };
    EVP_KDF *hkdf = EVP_KDF_fetch(NULL, "HKDF", NULL);
    EVP_KDF_CTX *context = EVP_KDF_CTX_new(hkdf);
    bool derived = context && EVP_KDF_derive(context, key, KEEL_KEY_SIZE, inputs) == 1;
    EVP_KDF_CTX_free(context);
    EVP_KDF_free(hkdf);
    return derived ? KEEL_OK : keel_fail(err, KEEL_ESYS, "OpenSSL cannot derive a key with HKDF and SHA-256");
}

int keel_token_key(const char *file, const char *binding, unsigned char key[KEEL_KEY_SIZE],
                   char source[KEEL_WHY_SIZE / 2], struct keel_error *err)
{
    struct token token = {0};
    char usual[PATH_MAX] = "";
    const char *variable = getenv(KEEL_TOKEN_VARIABLE), *path = *file ? file : usual;
    int rc = variable || *file ? KEEL_OK : find_default(usual, err);
    snprintf(source, KEEL_WHY_SIZE / 2, "%.300s", variable ? KEEL_TOKEN_VARIABLE : path);
    if (variable)
        token.size = (size_t)snprintf(token.text, sizeof token.text, "%s", variable);
    else if (rc == KEEL_OK)
        rc = read_file(path, &token, err);
    if (rc == KEEL_OK)
        rc = tidy(&token, source, err);
    if (rc == KEEL_OK)
        rc = derive(&token, binding, key, err);
    OPENSSL_cleanse(&token, sizeof token);
    return rc;
}
