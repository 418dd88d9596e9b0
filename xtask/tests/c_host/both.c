/* Both headers in one file, and both libraries in one program. It is C99, and C++ too. */

#include <stdio.h>

#include <immring_host.h>

#include <immring.h>

int main(void) {
    immring_status small = immring_poll(NULL);
    immring_host_status large = immring_host_flush(NULL, 0);
    printf("%d %d %s\n", small == IMMRING_BAD_ARGUMENT, large == IMMRING_HOST_BAD_ARGUMENT,
           immring_host_error_text());
    return 0;
}
