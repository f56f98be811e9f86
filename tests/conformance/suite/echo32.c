// SPDX-License-Identifier: GPL-2.0
/*
 * A 32-bit umad program. It answers class 4 requests whose methods lie in each
 * word of the mask, and ends after the one with method 127.
 */
#include <err.h>
#include <fcntl.h>
#include <rdma/ib_user_mad.h>
#include <sys/ioctl.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 4, "build with -m32");

enum { METHOD = 3, RESPONSE = 0x80, LAST_METHOD = 127 };

int main(int argc, char **argv)
{
	struct ib_user_mad_reg_req2 client = { .qpn = 1 };
	struct ib_user_mad_reg_req server = {
		.method_mask = { 1UL << 2, 1UL << (33 - 32), 1UL << (70 - 64), 1UL << (127 - 96) },
		.qpn = 1,
		.mgmt_class = 4,
		.mgmt_class_version = 1,
	};
	struct {
		struct ib_user_mad_hdr header;
		unsigned char mad[256];
	} record;
	int fd = argc == 2 ? open(argv[1], O_RDWR) : -1;

	if (fd < 0 || ioctl(fd, IB_USER_MAD_ENABLE_PKEY) ||
	    ioctl(fd, IB_USER_MAD_REGISTER_AGENT2, &client) ||
	    ioctl(fd, IB_USER_MAD_REGISTER_AGENT, &server) ||
	    ioctl(fd, IB_USER_MAD_UNREGISTER_AGENT, &client.id))
		err(1, "registering");
	do {
		if (read(fd, &record, sizeof(record)) != sizeof(record) || record.header.id != server.id)
			err(1, "read");
		record.mad[METHOD] |= RESPONSE;
		if (write(fd, &record, sizeof(record)) != sizeof(record))
			err(1, "write");
	} while (record.mad[METHOD] != (RESPONSE | LAST_METHOD));
	return 0;
}
