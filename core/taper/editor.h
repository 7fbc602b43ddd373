/* The line editor of the REPL. */

typedef struct tp_editor tp_editor;
enum { TP_EDITOR_LINE, TP_EDITOR_TAB, TP_EDITOR_CANCEL, TP_EDITOR_END };

/* Edits lines from the terminal with libedit. `history` is a file, or NULL. */
tp_editor *tp_editor_new(const char *history);
/* Takes keys until one of the events above. `text` is then the line, or for a Tab its part before the cursor. A Tab
 * leaves the line open: answer it with tp_editor_complete, and read on. */
int tp_editor_read(tp_editor *editor, const char *prompt, const char **text);
/* Inserts text at the cursor, after showing `choices` below the line unless that is empty. */
void tp_editor_complete(tp_editor *editor, const char *insertion, const char *choices);
void tp_editor_free(tp_editor *editor);
