#include "pmi/channel.h"

#include <event2/buffer.h>
#include <stdlib.h>

#include "control/bytes.h"

void keel_pmi_send(struct bufferevent *channel, struct keel_pmi_message message)
{
    if (bufferevent_write(channel, &message, sizeof message) < 0 ||
        (message.data && bufferevent_write(channel, message.data, message.size) < 0))
        keel_out_of_memory();
}

void keel_pmi_receive(struct bufferevent *channel, void (*take)(void *, const struct keel_pmi_message *),
                      void *context)
{
    struct evbuffer *input = bufferevent_get_input(channel);
    struct keel_pmi_message message;
    while (evbuffer_copyout(input, &message, sizeof message) == sizeof message &&
           evbuffer_get_length(input) - sizeof message >= message.size) {
        char *data = keel_allocate(message.size + 1, 1);
        evbuffer_drain(input, sizeof message);
        evbuffer_remove(input, data, message.size);
        message.data = data;
        take(context, &message);
        free(data);
    }
}
