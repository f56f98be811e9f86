// SPDX-License-Identifier: GPL-2.0

//! Empty: only the dependencies of this package are used.
