/* Times every launch between tp_watch_begin and tp_watch_end, for tp.profile. Each launch gets a mark before and after
 * it on its device's timeline. */
#include "probe/work.h"

static struct {
    json_t *launches;
    TP_ARRAY(tp_device) devices; /* of each launch */
    tp_timeline *timelines[TP_DEVICE_LIMIT];
    tp_table seen;
    bool code;
    tp_status status; /* the first failure, which the observer cannot return */
    char *message;
} watch;

static tp_status begin_launch(const tp_event *event) {
    tp_timeline **timeline = &watch.timelines[event->device];
    if (!*timeline) *timeline = tp_timeline_new(event->device);
    if (!*timeline || !TP_PUSH(watch.devices, event->device)) return tp_failure();
    return tp_describe_work(watch.launches, event, watch.code ? &watch.seen : NULL);
}

static void observe(const tp_event *event, bool after) {
    if (watch.status) return;
    if (!after) watch.status = begin_launch(event);
    if (!watch.status) watch.status = tp_timeline_mark(watch.timelines[event->device]);
    if (watch.status) watch.message = strdup(tp_last_error());
}

tp_status tp_watch_begin(bool code) {
    if (tp_observer) return tp_fail(TP_INVALID, "a probe cannot run inside another");
    watch.launches = json_array();
    watch.code = code;
    tp_observer = observe;
    return TP_OK;
}

static tp_status add_times(void) {
    if (watch.status) return tp_fail(watch.status, "%s", watch.message ? watch.message : "out of host memory");
    int marks[TP_DEVICE_LIMIT] = {0};
    for (int i = 0; i < watch.devices.count; i++) {
        tp_device device = watch.devices.at[i];
        double start = 0, seconds = 0;
        TP_TRY(tp_timeline_between(watch.timelines[device], 0, marks[device], &start));
        TP_TRY(tp_timeline_between(watch.timelines[device], marks[device], marks[device] + 1, &seconds));
        marks[device] += 2;
        json_t *launch = json_array_get(watch.launches, (size_t)i);
        json_object_set_new(launch, "start", json_real(start));
        json_object_set_new(launch, "seconds", json_real(seconds));
    }
    return TP_OK;
}

const char *tp_watch_end(void) {
    if (tp_observer != observe) return tp_refuse("tp_watch_end needs a tp_watch_begin");
    tp_observer = NULL;
    const char *text = add_times() ? NULL : tp_json_text(json_incref(watch.launches));
    json_decref(watch.launches);
    for (int i = 0; i < TP_DEVICE_LIMIT; i++) tp_timeline_free(watch.timelines[i]);
    free(watch.devices.at);
    free(watch.seen.slots);
    free(watch.message);
    memset(&watch, 0, sizeof watch);
    return text;
}
