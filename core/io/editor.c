/* Line editing with libedit. It runs one key at a time, so that a Tab can return to the caller with the line still
 * open, and completion needs no callback. */
#include "base/library.h"

#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>
#include <wchar.h>

/* clang-format off */
#define FUNCTIONS(X)                                                                                                   \
    X(el_init) X(el_end) X(el_set) X(el_get) X(el_gets) X(el_line) X(el_push) X(el_insertstr) X(el_resize)             \
    X(el_source) X(history_init) X(history_end) X(history)
/* clang-format on */

static struct {
#define DECLARE(name) __typeof__(name) *name;
    FUNCTIONS(DECLARE)
#undef DECLARE
} edit;

enum { HISTORY_LINES = 2000, NO_EVENT = -1, END_OF_INPUT = '\4' };

struct tp_editor {
    EditLine *line;
    History *history;
    char *history_file;
    char prompt[32];
    tp_text text;
    bool open;             /* a line is being edited */
    int event;             /* what came with, or instead of, the last key */
    const char *insertion; /* the answer to a Tab, during tp_editor_complete */
    const char *choices;
};

static tp_status load(void) {
    if (edit.history) return TP_OK;
    void *library = tp_library_open((const char *const[]){"libedit.so.2", "libedit.so.0", "libedit.so", NULL},
                                    "line editing needs libedit: install the package libedit2");
    if (!library) return tp_failure();
#define FIND(name) TP_TRY(tp_library_symbol(library, #name, &edit.name));
    FUNCTIONS(FIND)
#undef FIND
    return TP_OK;
}

static tp_editor *owner(EditLine *line) {
    void *editor = NULL;
    edit.el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static char *prompt_of(EditLine *line) { return owner(line)->prompt; }

/* Runs twice for each Tab: when it is typed, and when tp_editor_complete repeats it with the answer. */
static unsigned char on_tab(EditLine *line, int key) {
    (void)key;
    tp_editor *editor = owner(line);
    if (!editor->insertion) return editor->event = TP_EDITOR_TAB, CC_NORM;
    if (*editor->insertion) edit.el_insertstr(line, editor->insertion);
    if (!*editor->choices) return CC_REFRESH;
    printf("\n%s\n", editor->choices);
    return CC_REDISPLAY;
}

static void wake(int number) { (void)number; }

/* Waits for a key, or gives the event that came instead. After Ctrl-Z the shell has had the terminal. */
static int await_key(tp_editor *editor) {
    sigset_t awaited, before;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGINT);
    pthread_sigmask(SIG_BLOCK, &awaited, &before);
    struct sigaction continued;
    sigaction(SIGCONT, &(struct sigaction){.sa_handler = wake}, &continued);
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    bool cancelled = tp_take_interrupt();
    while (!cancelled && ppoll(&input, 1, NULL, &before) < 0) {
        cancelled = tp_take_interrupt();
        if (cancelled) break;
        edit.el_set(editor->line, EL_PREP_TERM, 0);
        edit.el_set(editor->line, EL_PREP_TERM, 1);
        fputs("\r", stdout);
        edit.el_set(editor->line, EL_REFRESH);
    }
    sigaction(SIGCONT, &continued, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return cancelled ? TP_EDITOR_CANCEL : input.revents & (POLLHUP | POLLERR | POLLNVAL) ? TP_EDITOR_END : NO_EVENT;
}

/* libedit calls this once the keys that it has pushed back for itself are used up. */
static int read_key(EditLine *line, wchar_t *key) {
    tp_editor *editor = owner(line);
    mbstate_t state = {0};
    while ((editor->event = await_key(editor)) == NO_EVENT) {
        char byte = 0;
        if (read(STDIN_FILENO, &byte, 1) != 1) {
            editor->event = tp_take_interrupt() ? TP_EDITOR_CANCEL : TP_EDITOR_END;
            break;
        }
        size_t used = mbrtowc(key, &byte, 1, &state);
        if (used <= 1) return 1;
        if (used == (size_t)-1) state = (mbstate_t){0};
    }
    return -1;
}

tp_editor *tp_editor_new(const char *history_file) {
    tp_editor *editor = load() ? NULL : tp_calloc(1, sizeof *editor);
    if (!editor) return NULL;
    const char *locale = setlocale(LC_CTYPE, "");
    if (!locale || !strcmp(locale, "C")) setlocale(LC_CTYPE, "C.UTF-8"); /* or libedit drops all but ASCII */
    editor->line = edit.el_init("taper", stdin, stdout, stderr);
    editor->history = edit.history_init();
    editor->history_file = history_file ? strdup(history_file) : NULL;
    if (!editor->line || !editor->history) {
        tp_editor_free(editor);
        return tp_refuse("libedit could not start");
    }
    HistEvent event;
    edit.history(editor->history, &event, H_SETSIZE, HISTORY_LINES);
    edit.history(editor->history, &event, H_SETUNIQUE, 1);
    if (history_file) edit.history(editor->history, &event, H_LOAD, history_file);

    EditLine *line = editor->line;
    edit.el_set(line, EL_CLIENTDATA, editor);
    edit.el_set(line, EL_GETCFN, read_key);
    edit.el_set(line, EL_PROMPT, prompt_of);
    edit.el_set(line, EL_EDITOR, "emacs");
    edit.el_set(line, EL_HIST, edit.history, editor->history);
    edit.el_set(line, EL_ADDFN, "complete", "Complete a name", on_tab);
    static const char *const keys[][2] = {{"^R", "em-inc-search-prev"},      {"^W", "ed-delete-prev-word"},
                                          {"\\e[3~", "ed-delete-next-char"}, {"\\e[1~", "ed-move-to-beg"},
                                          {"\\e[4~", "ed-move-to-end"},      {"\\e[1;5C", "em-next-word"},
                                          {"\\e[1;5D", "ed-prev-word"}};
    for (int i = 0; i < TP_LENGTH(keys); i++) edit.el_set(line, EL_BIND, keys[i][0], keys[i][1], NULL);
    edit.el_source(line, NULL);
    edit.el_set(line, EL_BIND, "^I", "complete", NULL);
    return editor;
}

void tp_editor_free(tp_editor *editor) {
    if (editor->line) edit.el_end(editor->line);
    if (editor->history) edit.history_end(editor->history);
    free(editor->history_file);
    free(editor->text.at);
    free(editor);
}

static void set_open(tp_editor *editor, bool open) {
    edit.el_set(editor->line, EL_UNBUFFERED, open);
    edit.el_set(editor->line, EL_PREP_TERM, open);
    editor->open = open;
}

static void remember(tp_editor *editor, const char *text) {
    if (!text[strspn(text, " \t")]) return;
    HistEvent event;
    edit.history(editor->history, &event, H_ENTER, text);
    if (editor->history_file) edit.history(editor->history, &event, H_SAVE, editor->history_file);
}

static int next_event(tp_editor *editor) {
    editor->event = NO_EVENT;
    for (;;) {
        int count = 0;
        edit.el_resize(editor->line);
        edit.el_gets(editor->line, &count);
        const LineInfo *line = edit.el_line(editor->line);
        int length = (int)(line->lastchar - line->buffer);
        if (editor->event == TP_EDITOR_TAB)
            tp_print(&editor->text, "%.*s", (int)(line->cursor - line->buffer), line->buffer);
        if (editor->event != NO_EVENT) return editor->event;
        if (length == 1 && *line->buffer == END_OF_INPUT) return TP_EDITOR_END;
        if (length && line->lastchar[-1] == '\n') {
            tp_print(&editor->text, "%.*s", length - 1, line->buffer);
            return TP_EDITOR_LINE;
        }
    }
}

static void press(tp_editor *editor, const char *key) {
    int count = 0;
    edit.el_push(editor->line, key);
    edit.el_gets(editor->line, &count);
}

int tp_editor_read(tp_editor *editor, const char *prompt, const char **text) {
    snprintf(editor->prompt, sizeof editor->prompt, "%s", prompt);
    if (!editor->open) set_open(editor, true);
    free(editor->text.at);
    editor->text = (tp_text){0};
    int event = next_event(editor);
    *text = editor->text.at ? editor->text.at : "";
    if (event == TP_EDITOR_CANCEL) press(editor, "\5"); /* to the end, since the line may have wrapped */
    if (event != TP_EDITOR_TAB) set_open(editor, false);
    if (event == TP_EDITOR_LINE) remember(editor, *text);
    return event;
}

void tp_editor_complete(tp_editor *editor, const char *insertion, const char *choices) {
    editor->insertion = insertion;
    editor->choices = choices;
    press(editor, "\t");
    editor->insertion = NULL;
}
