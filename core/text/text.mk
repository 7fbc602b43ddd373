# PCRE2 is opened when the first tokenizer is made.
PACKAGES += libpcre2-8-0 libpcre2-dev
