def check_slot_visibility(impression):
    if impression["slot"]["width"] * impression["slot"]["height"] < 100:
        return "the slot is too small to see"
    return None
