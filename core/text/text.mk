# Oniguruma is opened when the first pattern is compiled.
PACKAGES += libonig5 libonig-dev
