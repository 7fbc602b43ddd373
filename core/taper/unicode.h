/* UTF-8 as Unicode defines it: no overlong forms, no surrogates, nothing past U+10FFFF. */

/* How many bytes at the start of `text` are whole characters. */
int64_t tp_utf8_valid_length(const char *text, int64_t length);
/* For text that starts with no whole character, how many bytes one U+FFFD replaces: those of a character that was cut
 * short, or else one. */
int tp_utf8_invalid_length(const char *text, int64_t length);
