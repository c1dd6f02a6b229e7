#include "replica/courier.h"
#include "cli/cli.h"

int keel_cli_courier(int argc, char **argv)
{
    if (argc > 0)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "a courier takes no arguments, such as \"%s\"", argv[0]);
    return keel_courier_run();
}
