from granules.testing import TransportSuite
from granules_transports.inproc import InprocTransport
from granules_transports.shm.transport import SharedMemoryTransport, ShmTransport
from granules_transports.tcp.transport import TcpTransport


class TestInproc(TransportSuite):
    transport = InprocTransport


class TestShm(TransportSuite):
    transport = ShmTransport


class TestSharedMemory(TransportSuite):
    transport = SharedMemoryTransport


class TestTcp(TransportSuite):
    transport = TcpTransport
