// The source of every kernel in catalog.h.
#pragma once

#include "kernels/gfx950/catalog.h"
#include "kernels/gfx950/device/attend.h"
#include "kernels/gfx950/device/plain.h"
#include "kernels/gfx950/device/probe.h"
#include "kernels/gfx950/device/reduce.h"
#include "kernels/gfx950/device/rows.h"
#include "kernels/gfx950/device/stream_read.h"
