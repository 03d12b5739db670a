// The source of every kernel in catalog.h.
#pragma once

#include "kernels/hip/gfx950/attend.h"
#include "kernels/hip/gfx950/catalog.h"
#include "kernels/hip/gfx950/index_keys.h"
#include "kernels/hip/gfx950/plain.h"
#include "kernels/hip/gfx950/portable.h"
#include "kernels/hip/gfx950/probe.h"
#include "kernels/hip/gfx950/reduce.h"
#include "kernels/hip/gfx950/rows.h"
#include "kernels/hip/gfx950/stream_read.h"
