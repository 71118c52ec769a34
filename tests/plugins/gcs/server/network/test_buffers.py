from modfs_gcs.server.network.buffers import BufferPool

SIZE = 3 << 20


def test_a_buffer_is_used_again_only_after_its_last_view_is_gone():
    pool = BufferPool()
    view = pool.allocate(SIZE).toreadonly()[:4]
    other = pool.allocate(SIZE)
    other[:4] = b"used"
    assert view == bytes(4)
    del other
    assert pool.allocate(SIZE)[:4] == b"used"


def test_a_copy_outlives_its_source_and_later_uploads(bucket, put):
    source = put("a", b"a" * SIZE)
    copy = bucket.copy_blob(source, bucket, "copy")
    source.delete()
    put("b", b"b" * SIZE)
    assert copy.download_as_bytes() == b"a" * SIZE
