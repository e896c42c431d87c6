#ifndef VECENV_CACHE_LINE_H
#define VECENV_CACHE_LINE_H

/* In bytes. Two cores that write to the same line slow each other down. */
#define CACHE_LINE 64

#endif
